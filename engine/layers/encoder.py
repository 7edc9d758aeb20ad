"""From crops to image tokens, which stay on the device in a table of features until their slot is reused."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.interface import Kernels
from engine.layers.loader import Linear, Loader
from engine.layers.pooling import most_sources, sources
from engine.layers.vit import ViT

# The encoder's packed inputs: three counts, each on a 16-byte boundary; the line of `features` that each token goes
# to; and the table of sources.
_PATCHES, _POOLED, _TOKENS, _HEADER = 0, 4, 8, 12


class Encoder:
    def __init__(self, tower: ViT, projector: Sequence[tuple[Linear, int]], loader: Loader, slots: int) -> None:
        """`projector` has each layer with the width of its output. A GELU stands between two."""
        self.spec = spec = tower.spec
        self.most_crops, self._tower = tower.most_crops, tower
        tokens = self._tokens(tower.most_crops)
        self._projector = [(layer, loader.buffer(tokens, width)) for layer, width in projector]
        self._pooled = loader.buffer(tokens * spec.group, spec.width)
        self._table_at = _HEADER + -(-tokens // 4) * 4
        self.inputs = loader.device.buffer((self._table_at + tokens * spec.group * most_sources(spec),), torch.int32)
        self.features = loader.buffer(slots * spec.tokens, projector[-1][1])

    def pack(self, visuals: Sequence[tuple[tuple[int, int], int]], out: NDArray[np.int32]) -> int:
        """Write the inputs for these visuals, each a (grid, slot of features). Returns how many words there are."""
        spec, crops, tokens, at = self.spec, 0, 0, self._table_at
        for grid, slot in visuals:
            out[_HEADER + tokens :][: spec.tokens] = np.arange(slot * spec.tokens, (slot + 1) * spec.tokens)
            table = sources(spec, grid).ravel()
            out[at : at + len(table)] = table + crops * spec.patches if crops else table
            crops, tokens, at = crops + spec.crops(grid), tokens + spec.tokens, at + len(table)
        out[:_HEADER:4] = crops * spec.patches, tokens * spec.group, tokens
        return at

    def normalise(self, pixels: Tensor, kernels: Kernels) -> None:
        kernels.normalise(pixels, self._tower.scaled, self._live(_PATCHES))

    def forward(self, crops: int, kernels: Kernels) -> None:
        spec, tokens, live = self.spec, self._tokens(crops), self._live(_TOKENS)
        patches = self._tower.forward(kernels, crops, self._live(_PATCHES))
        pooled = self._pooled[: tokens * spec.group]
        table = self.inputs[self._table_at :][: len(pooled) * most_sources(spec)].view(len(pooled), -1)
        kernels.average(patches, table, pooled, self._live(_POOLED))
        x = pooled.view(tokens, -1)
        for number, (layer, out) in enumerate(self._projector, 1):
            layer(kernels, x, out[:tokens], live, gelu=number < len(self._projector))
            x = out[:tokens]
        kernels.scatter(x, self.inputs[_HEADER:][:tokens], self.features, live)

    def _tokens(self, crops: int) -> int:
        """Tiles that are stitched make one visual, and a step encodes one of those."""
        return self.spec.tokens * (crops if self.spec.shuffle else 1)

    def _live(self, at: int) -> Tensor:
        return self.inputs[at : at + 1]
