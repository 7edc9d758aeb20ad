"""Puts a checkpoint's tensors on a device, in the forms that the kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.devices.interface import Device
from engine.kernels.interface import Kernels, Matrix
from engine.layers.weights import Weights


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None

    def __call__(self, kernels: Kernels, x: Tensor, out: Tensor, live: Tensor, gelu: bool = False) -> None:
        kernels.linear(x, self.weight, self.bias, out, live, gelu)


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, kernels: Kernels, x: Tensor, updates: tuple[Tensor, ...], out: Tensor, live: Tensor) -> None:
        kernels.layer_norm(x, updates, self.weight, self.bias, self.eps, out, live)


class Loader:
    def __init__(self, weights: Weights, device: Device, dtype: torch.dtype) -> None:
        self.read, self.device, self.dtype = weights, device, dtype

    def buffer(self, lines: int, width: int) -> Tensor:
        return self.device.buffer((lines, width), self.device.kernels.activation_dtype(self.dtype))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.device.place(self.read(name, shape).to(self.dtype))

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(self.tensor(f"{name}.weight", width), self.tensor(f"{name}.bias", width), eps)

    def linear(self, outputs: dict[str, int], inputs: int, biased: bool = True) -> Linear:
        """`outputs` has a size for each name: projections of the same input become one matrix."""

        def read(part: str, *rest: int) -> Tensor:
            return self.joined([self.read(f"{name}.{part}", (size, *rest)) for name, size in outputs.items()])

        return self.linear_of(read("weight", inputs), read("bias") if biased else None)

    def joined(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        """As torch.cat, which would import torch's compiler for tensors without values."""
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        whole = torch.empty(shape, dtype=self.dtype, device=parts[0].device)
        for target, source in zip(whole.split(sizes, dim), parts, strict=True):
            target.copy_(source)
        return whole

    def linear_of(self, weight: Tensor, bias: Tensor | None) -> Linear:
        matrix = self.device.kernels.pack(self.device.place(weight.to(self.dtype)))
        return Linear(matrix, None if bias is None else self.device.place(bias.to(self.dtype)))


def aligned(width: int) -> int:
    """A matrix product is fastest when its lines are multiples of 16."""
    return -(-width // 16) * 16
