"""What this machine has for replicas to run on, found out without importing torch."""

import importlib.util
import runpy
from pathlib import Path

from engine.devices.nvidia import card_count, old_driver
from engine.errors import DegasError


def count_gpus() -> int:
    """Raises DegasError if there are cards but their driver is too old for torch."""
    count = card_count() if torch_has_cuda() else 0
    if count and (cause := old_driver(_cuda_of_torch())):
        raise DegasError(f"the GPU cannot be used: {cause}, or use --device cpu")
    return count


def torch_has_cuda() -> bool:
    return bool(_cuda_of_torch())


def _cuda_of_torch() -> str | None:
    spec = importlib.util.find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] if spec and spec.origin else None
