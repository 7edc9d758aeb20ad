"""What this machine has for replicas to run on, found out without importing torch."""

import ctypes
import importlib.util
import runpy
from pathlib import Path


def count_gpus() -> int:
    """The driver heeds CUDA_VISIBLE_DEVICES. Counting makes no context, and so takes no memory on a card."""
    if not torch_has_cuda():
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])
