"""What this machine has for replicas to run on."""

import ctypes
import subprocess
import sys

from engine.errors import DegasError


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
