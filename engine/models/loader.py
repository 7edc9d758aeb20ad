"""Puts a checkpoint's tensors on a device, in the forms that the kernels take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.devices.interface import Device
from engine.kernels.interface import Kernels, Matrix
from engine.models.weights import Weights


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None

    def __call__(self, kernels: Kernels, x: Tensor, out: Tensor, live: Tensor) -> None:
        kernels.linear(x, self.weight, self.bias, out, live)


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

        def joined(part: str, *rest: int) -> Tensor:
            parts = [self.read(f"{name}.{part}", (size, *rest)) for name, size in outputs.items()]
            whole = torch.empty((sum(outputs.values()), *rest), dtype=self.dtype, device=parts[0].device)
            for target, source in zip(whole.split(list(outputs.values())), parts, strict=True):
                target.copy_(source)  # torch.cat would import torch's compiler for tensors without values
            return whole

        return self.linear_of(joined("weight", inputs), joined("bias") if biased else None)

    def linear_of(self, weight: Tensor, bias: Tensor | None) -> Linear:
        matrix = self.device.kernels.pack(self.device.place(weight.to(self.dtype)))
        return Linear(matrix, None if bias is None else self.device.place(bias.to(self.dtype)))


def aligned(width: int) -> int:
    """A matrix product is fastest when its lines are multiples of 16."""
    return -(-width // 16) * 16
