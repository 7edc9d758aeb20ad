"""What every architecture has, and all that the pipeline knows of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from engine.kernels.interface import Batch, Kernels, RowTable
from engine.layers.encoder import Encoder
from engine.layers.loader import Linear, Loader
from engine.layers.regions import RegionHeads
from engine.protocol.layout import FEATURE_IDS, PAGE_TOKENS
from engine.protocol.spec import ModelSpec


@dataclass(frozen=True)
class Sizes:
    """The most that a model's buffers have to hold."""

    context: int
    tokens: int  # in a step
    logits: int
    crops: int = 0
    feature_slots: int = 0  # encoded visuals that are kept


class Model(ABC):
    hidden: Tensor
    _head: Linear

    def __init__(self, spec: ModelSpec, loader: Loader, sizes: Sizes) -> None:
        self.spec, self._loader = spec, loader
        self.logits = loader.buffer(sizes.logits, spec.vocab)
        self.encoder: Encoder | None = None
        self.regions: RegionHeads | None = None

    @abstractmethod
    def forward(self, kernels: Kernels, batch: Batch, rows: RowTable, cache: Sequence[Tensor]) -> Tensor:
        """Store the step's KV, and return the lines of `self.hidden` for the tokens that get logits."""

    def lm_head(self, kernels: Kernels, hidden: Tensor, live: Tensor) -> None:
        self._head(kernels, hidden, self.logits[: len(hidden)], live)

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
