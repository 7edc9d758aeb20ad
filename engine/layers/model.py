"""What every architecture has, and all that the pipeline knows of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from engine.kernels.interface import Batch, Kernels, RowTable
from engine.layers.encoder import Encoder
from engine.layers.loader import Loader
from engine.layers.regions import RegionHeads
from engine.protocol.layout import FEATURE_IDS, PAGE_TOKENS
from engine.protocol.spec import ModelSpec


@dataclass(frozen=True)
class Sizes:
    """The most that a model's buffers have to hold."""

    context: int
    tokens: int  # in a step
    entries: int
    crops: int = 0
    feature_slots: int = 0  # encoded visuals that are kept


class Model(ABC):
    def __init__(self, spec: ModelSpec, loader: Loader, sizes: Sizes) -> None:
        self.spec, self._loader = spec, loader
        self.logits = loader.buffer(sizes.entries, spec.vocab)
        self.encoder: Encoder | None = None
        self.regions: RegionHeads | None = None

    @abstractmethod
    def forward(self, kernels: Kernels, batch: Batch, rows: RowTable, cache: Sequence[Tensor]) -> None:
        """Store the step's KV, and leave the logits after each entry's last token in `self.logits`."""

    @property
    def page_bytes(self) -> int:
        spec = self.spec
        return spec.layers * 2 * spec.kv_heads * PAGE_TOKENS * spec.head_dim * self._loader.dtype.itemsize

    def new_cache(self, pages: int) -> list[Tensor]:
        shape = (2, pages, self.spec.kv_heads, PAGE_TOKENS, self.spec.head_dim)
        return [self._loader.device.buffer(shape, self._loader.dtype) for _ in range(self.spec.layers)]

    def _embed(self, kernels: Kernels, table: Tensor, batch: Batch, out: Tensor) -> None:
        """Each source fills the lines of its own range of ids."""
        if self.regions:
            self.regions.embed(kernels, batch, out)
        kernels.gather(table, batch.ids, out, batch.live_tokens)
        if self.encoder:
            kernels.gather(self.encoder.features, batch.ids, out, batch.live_tokens, FEATURE_IDS)
