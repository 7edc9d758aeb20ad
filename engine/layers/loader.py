"""What a block is built with: a checkpoint's tensors, and a device to put them and its buffers on."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from engine.checkpoint.parameters import Parameter
from engine.devices.interface import Device
from engine.layers.formats import Unquantized, WeightFormat
from engine.layers.weights import Weights


class Loader:
    def __init__(self, weights: Weights, device: Device, dtype: torch.dtype) -> None:
        self.read, self.device, self.dtype = weights, device, dtype
        self.format: WeightFormat = Unquantized(weights, device, dtype)
        self._shared: dict[Hashable, Tensor] = {}

    def with_weights(self, weights: Weights) -> "Loader":
        """For a drafter. It never runs while its target does, so the two share their scratch."""
        other = Loader(weights, self.device, self.dtype)
        other._shared = self._shared
        return other

    def tensor(self, parameter: Parameter) -> Tensor:
        return self.place(self.read(*parameter))

    def place(self, tensor: Tensor) -> Tensor:
        return self.device.place(tensor.to(self.dtype))

    def buffer(self, lines: int, size: int) -> Tensor:
        return self.device.buffer((lines, size), self.device.kernels.activation_dtype(self.dtype))

    def scratch(self, use: str, lines: int, size: int) -> Tensor:
        """A buffer that a block needs only while it runs, and so shares with the others of its sizes."""
        return self.shared((use, lines, size), lambda: self.buffer(lines, size))

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]
