"""What this machine has for replicas to run on, found out without importing torch."""

import ctypes
import importlib.util
import runpy
from pathlib import Path

from engine.devices.nvidia import old_driver
from engine.errors import DegasError


def count_gpus() -> int:
    """The driver heeds CUDA_VISIBLE_DEVICES. Counting makes no context, and so takes no memory on a card.

    Raises DegasError if there are cards but their driver is too old for torch.
    """
    if not torch_has_cuda():
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    if count.value and (cause := old_driver(_cuda_of_torch())):
        raise DegasError(f"the GPU cannot be used: {cause}, or use --device cpu")
    return count.value


def torch_has_cuda() -> bool:
    return bool(_cuda_of_torch())


def _cuda_of_torch() -> str | None:
    spec = importlib.util.find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] if spec and spec.origin else None
