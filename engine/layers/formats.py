"""How a checkpoint stores a matrix, and its way from there to the form that the kernels multiply by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engine.checkpoint.parameters import Parameter
from engine.devices.interface import Device
from engine.kernels.interface import Matrix
from engine.layers.weights import Weights


class WeightFormat(Protocol):
    def load(self, parts: Sequence[Parameter], order: Tensor | None) -> Matrix:
        """One matrix with the outputs of all `parts`, rearranged by `order` if there is one."""


@dataclass(frozen=True)
class Unquantized:
    read: Weights
    device: Device
    dtype: torch.dtype

    def load(self, parts: Sequence[Parameter], order: Tensor | None) -> Matrix:
        weight = joined([self.read(*part) for part in parts], self.dtype, order=order)
        return self.device.kernels.pack(self.device.place(weight))


def joined(parts: Sequence[Tensor], dtype: torch.dtype, dim: int = 0, order: Tensor | None = None) -> Tensor:
    """As torch.cat, which would import torch's compiler for tensors without values; then in `order` along `dim`."""
    if len(parts) == 1:
        whole = parts[0].to(dtype)
    else:
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        whole = torch.empty(shape, dtype=dtype, device=parts[0].device)
        for target, source in zip(whole.split(sizes, dim), parts, strict=True):
            target.copy_(source)
    return whole if order is None else whole.index_select(dim, order.to(whole.device))
