"""One call, made twice from the same host tensors: by a device's kernels, and by the reference on the host."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from engine.devices.interface import Device
from engine.kernels.reference import ReferenceKernels


class Mismatch(Exception):
    """A kernel's result is not the reference's."""


def run_both(device: Device, call: Callable[..., None], *arguments: Any) -> tuple[Any, Any]:
    """The arguments as `call(kernels, *arguments)` leaves them on the device, and as the reference leaves them."""
    placed = mapped(arguments, lambda tensor: device.place(tensor.clone()))
    device.run(lambda kernels: call(kernels, *placed))

    def download(tensor: Tensor) -> Tensor:
        host = device.pinned(tensor.shape, tensor.dtype)
        device.compute.copy(host, tensor)
        return host

    got = mapped(placed, download)
    device.synchronize()
    wanted = mapped(arguments, torch.clone)
    call(ReferenceKernels(), *wanted)
    return got, wanted


def rounding(dtype: torch.dtype) -> float:
    """How far honest rounding can move a result of about 1."""
    return max(6 * torch.finfo(dtype).eps, 1e-4)


def expect(what: str, got: Tensor, wanted: Tensor, tolerance: float = 0.0) -> None:
    """The tolerance is both absolute and relative."""
    wrong = ~torch.isclose(got, wanted, tolerance, tolerance) if tolerance else got != wanted
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{what}: {int(wrong.sum()):,} of {wrong.numel():,} values differ, the first at {list(at)} "
            f"being {got[at].item():.7g} and not {wanted[at].item():.7g}"
        )


def mapped(value: Any, change: Callable[[Tensor], object]) -> Any:
    """The value with each tensor in it changed, through tuples and dataclasses."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        return tuple(mapped(each, change) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: mapped(getattr(value, each.name), change) for each in fields(value)})
    return value
