"""Which device the replicas take on this machine, and how many there are."""

import ctypes
import subprocess
import sys
from dataclasses import replace

from deployments.config import ModelConfig
from engine.errors import DegasError


def place(model: ModelConfig, gpus: int) -> ModelConfig:
    """`model` with its device and its number of replicas decided."""
    device = model.engine.device
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    replicas = model.replicas or (gpus if device == "cuda" else 1)
    if device == "cuda" and not gpus:
        raise DegasError("--device cuda needs a GPU and a CUDA build of torch, and none was found; try --device cpu")
    if device == "cuda" and replicas > gpus:
        raise DegasError(f"--replicas is {replicas} but each needs its own GPU and there are {gpus}; ask for fewer")
    return replace(model, engine=replace(model.engine, device=device), replicas=replicas)


def count_gpus() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return _ask("engine.devices.cuda", "gpu_count")


def count_cores() -> int:
    return _ask("engine.kernels.cpu.machine", "thread_count")


def _ask(module: str, function: str) -> int:
    """Call a function in a short-lived process, so that this one never holds torch or a CUDA context."""
    code = f"from {module} import {function}; print({function}())"
    answer = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise DegasError(f"could not look at this machine's devices: {cause}")
    return int(answer.stdout.split()[-1])
