"""A matrix and its bias."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from engine.checkpoint.parameters import LinearParameters
from engine.kernels.interface import Kernels, Matrix
from engine.layers.formats import joined
from engine.layers.loader import Loader


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None

    @classmethod
    def load(cls, parameters: LinearParameters, loader: Loader, order: Tensor | None = None) -> Self:
        """`order` rearranges the outputs."""
        biases = [loader.read(*bias) for bias in parameters.biases]
        bias = loader.place(joined(biases, loader.dtype, order=order)) if biases else None
        return cls(loader.format.load(parameters.weights, order), bias)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, loader: Loader) -> Self:
        """From a weight that is not a matrix of the checkpoint as it stands."""
        return cls(loader.device.kernels.pack(loader.place(weight)), bias)

    def __call__(self, kernels: Kernels, x: Tensor, out: Tensor, live: Tensor, gelu: bool = False) -> None:
        kernels.linear(x, self.weight, self.bias, out, live, gelu)
