"""The target's hidden states, on their way to one state for each token."""

import torch
from torch import Tensor

from engine.checkpoint.speculator import SpeculatorParameters
from engine.kernels.interface import Kernels
from engine.layers.linear import Linear
from engine.layers.loader import Loader
from engine.layers.norm import Norm
from engine.protocol.speculator import SpeculatorSpec


class SideBySide:
    """Lines of several parts of one size, which are written part by part."""

    def __init__(self, loader: Loader, lines: int, parts: int, size: int) -> None:
        self.lines = loader.buffer(lines, parts * size)
        self._parts = self.lines.view(lines * parts, size)
        firsts = torch.arange(lines, dtype=torch.int32) * parts
        self._indices = [loader.device.place(firsts + part) for part in range(parts)]

    def write(self, kernels: Kernels, part: int, source: Tensor, live: Tensor) -> None:
        kernels.scatter(source, self._indices[part][: len(source)], self._parts, live)


class TargetStates:
    def __init__(self, spec: SpeculatorSpec, parameters: SpeculatorParameters, loader: Loader, tokens: int) -> None:
        norm, parts, size = spec.body.layers[0].norm, len(spec.taps), spec.target_size
        self._taps, self._joined = spec.taps, SideBySide(loader, tokens, parts, size)
        # Each norm comes with a buffer for its result.
        self._tap_norms = [
            (Norm(norm, each, loader), loader.scratch("tap", tokens, size)) for each in parameters.tap_norms
        ]
        self._joined_norm = None
        if parameters.joined_norm:
            self._joined_norm = Norm(norm, parameters.joined_norm, loader), loader.buffer(tokens, parts * size)
        self._fc = Linear.load(parameters.fc, loader)
        self.fused = loader.buffer(tokens, spec.body.hidden_size)

    def tap(self, kernels: Kernels, layer: int, stream: Tensor, live: Tensor) -> None:
        """The target's decoder calls this before each of its layers."""
        for part in (part for part, tapped in enumerate(self._taps) if tapped == layer):
            state = _normed(kernels, *self._tap_norms[part], stream, live) if self._tap_norms else stream
            self._joined.write(kernels, part, state, live)

    def fuse(self, kernels: Kernels, tokens: int, live: Tensor) -> Tensor:
        """Returns the step's part of `fused`."""
        joined = self._joined.lines[:tokens]
        if self._joined_norm:
            joined = _normed(kernels, *self._joined_norm, joined, live)
        self._fc(kernels, joined, self.fused[:tokens], live)
        return self.fused[:tokens]


def _normed(kernels: Kernels, norm: Norm, out: Tensor, x: Tensor, live: Tensor) -> Tensor:
    norm(kernels, x, (), out[: len(x)], live)
    return out[: len(x)]
