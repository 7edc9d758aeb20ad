"""From crops to image tokens, which stay on the device in a table of features until their lines are reused."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.checkpoint.parameters import VisionParameters
from engine.kernels.interface import Kernels
from engine.layers.linear import Linear
from engine.layers.loader import Loader
from engine.layers.sizes import Sizes
from engine.layers.vit import ViT
from engine.protocol.layout import PAGE_TOKENS
from engine.protocol.merging import Grid
from engine.protocol.spec import VisionSpec

# The encoder's packed inputs: three counts, each on a 16-byte boundary; the line of `features` that each token goes
# to; and the table of sources.
_PATCHES, _POOLED, _TOKENS, _HEADER = 0, 4, 8, 12


class Encoder:
    def __init__(self, spec: VisionSpec, parameters: VisionParameters, loader: Loader, sizes: Sizes) -> None:
        self.spec, self._most_sources = spec, spec.most_sources
        self.most_patches, self.most_tokens = sizes.patches, self._tokens(sizes.patches)  # in a step
        self._vit, tokens = ViT(spec, parameters, loader, sizes.patches), self.most_tokens
        self._projector = [
            (Linear.load(layer, loader), loader.buffer(tokens, layer.outputs)) for layer in parameters.projector
        ]
        self._pooled = loader.buffer(tokens * spec.merge.group, spec.hidden_size)
        self._table_at = _HEADER + -(-tokens // 4) * 4
        self.inputs = loader.device.buffer((self._table_at + len(self._pooled) * self._most_sources,), torch.int32)
        self.features = loader.buffer(sizes.feature_pages * PAGE_TOKENS, parameters.projector[-1].outputs)

    def buckets(self, pads: bool) -> range:
        """In patches. A crop is too much work to pad with, so each count of them has its bucket."""
        fewest = self.spec.crops((1, 1)) * self.spec.patches if pads else self.most_patches
        return range(fewest, self.most_patches + 1, self.spec.patches)

    def pack(self, images: Sequence[tuple[Grid, NDArray[np.int32]]], out: NDArray[np.int32]) -> int:
        """Write the inputs for images, each a grid and its lines of features. Returns how many words there are."""
        spec, patches, tokens, at = self.spec, 0, 0, self._table_at
        for grid, lines in images:
            out[_HEADER + tokens :][: len(lines)] = lines
            table = source_table(spec, grid).ravel()
            out[at : at + len(table)] = np.where(table < 0, table, table + patches) if patches else table
            patches, tokens, at = patches + spec.crops(grid) * spec.patches, tokens + len(lines), at + len(table)
        out[:_HEADER:4] = patches, tokens * spec.merge.group, tokens
        return at

    def normalise(self, pixels: Tensor, kernels: Kernels) -> None:
        kernels.normalise(pixels, self._vit.scaled, self._live(_PATCHES))

    def forward(self, patches: int, kernels: Kernels) -> None:
        spec, tokens, live = self.spec, self._tokens(patches), self._live(_TOKENS)
        encoded = self._vit.forward(kernels, patches, self._live(_PATCHES))
        pooled = self._pooled[: tokens * spec.merge.group]
        table = self.inputs[self._table_at :][: len(pooled) * self._most_sources].view(len(pooled), -1)
        kernels.average(encoded, table, pooled, self._live(_POOLED))
        x = pooled.view(tokens, -1)
        for number, (layer, out) in enumerate(self._projector, 1):
            layer(kernels, x, out[:tokens], live, gelu=number < len(self._projector))
            x = out[:tokens]
        kernels.scatter(x, self.inputs[_HEADER:][:tokens], self.features, live)

    def _tokens(self, patches: int) -> int:
        return self.spec.tokens(patches // self.spec.patches)

    def _live(self, at: int) -> Tensor:
        return self.inputs[at : at + 1]


@cache
def source_table(spec: VisionSpec, grid: Grid) -> NDArray[np.int32]:
    """[tokens * group, most_sources]: the patches that are averaged into each line, filled up with -1."""
    most = spec.most_sources
    return np.array([line + [-1] * (most - len(line)) for line in spec.merge.sources(spec.across, grid)], np.int32)
