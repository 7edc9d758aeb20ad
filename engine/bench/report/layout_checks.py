"""The start-up check for every quantized layout.

It runs on every core, and leaves the kernels in Triton's cache. Compiled one by one, they would take up the time of the
sections that measure them.
"""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context

import torch

from engine.bench.report.document import Say
from engine.bench.report.scales import Scale
from engine.config import EngineConfig
from engine.devices.choice import open_device
from engine.devices.interface import Device
from engine.errors import DegasError
from engine.kernels.layouts import LAYOUTS, random_matrix
from engine.runner.selfcheck import check_matrices

_WORKER_BYTES = 2**30  # of the card
_OUTPUTS = 80


def run(device: Device, scale: Scale, say: Say) -> None:
    if device.kind != "cuda":
        return say(f"These checks need a GPU, and have no meaning on the {device.kind} device.")
    workers = min(len(os.sched_getaffinity(0)), len(scale.layouts), device.cache_bytes() // _WORKER_BYTES)
    check_layouts(partial(open_device, EngineConfig("random", "cuda")), scale, max(workers, 1), say)


def check_layouts(new_device: Callable[[], Device], scale: Scale, workers: int, say: Say) -> None:
    failed = []
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        errors = pool.map(partial(_error, new_device, scale), scale.layouts)
        for name, error in zip(scale.layouts, errors, strict=True):
            say({"layout": name, "check": error or "passed"})
            failed += [name] * bool(error)
    if failed:
        raise DegasError(f"not every layout passed its check ({', '.join(failed)})")


def _error(new_device: Callable[[], Device], scale: Scale, name: str) -> str | None:
    torch.set_num_threads(1)  # the other cores have checks of their own
    weight = random_matrix(LAYOUTS[name], _OUTPUTS, scale.llama.hidden_size, scale.kernel_dtype)
    try:
        with closing(new_device()) as device:
            check_matrices(device, scale.llama, [weight])
    except DegasError as error:
        return str(error)[:400]
    return None
