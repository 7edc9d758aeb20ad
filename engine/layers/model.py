"""A model on a device, and all that the runner knows of one."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from engine.checkpoint.parameters import parameters_of
from engine.kernels.interface import Batch, Kernels, RowTable
from engine.layers.decoder import Decoder
from engine.layers.encoder import Encoder
from engine.layers.linear import Linear
from engine.layers.loader import Loader
from engine.layers.regions import RegionHeads
from engine.layers.sizes import Sizes
from engine.protocol.layout import FEATURE_IDS, PAGE_TOKENS
from engine.protocol.spec import ModelSpec


class Model:
    def __init__(self, spec: ModelSpec, loader: Loader, sizes: Sizes) -> None:
        parameters = parameters_of(spec)
        self.spec, self._device, self._dtype = spec, loader.device, loader.dtype
        self._embedding = loader.tensor(parameters.embedding)
        self._decoder = Decoder(spec, parameters, loader, sizes)
        if parameters.head:
            self._head = Linear.load(parameters.head, loader)
        else:
            self._head = Linear(loader.device.kernels.pack(self._embedding), None)
        self.hidden = self._decoder.hidden  # [logits, hidden_size], where `forward` leaves its result
        self.logits = loader.buffer(sizes.logits, spec.vocab)
        self.encoder: Encoder | None = None
        self.regions: RegionHeads | None = None
        if spec.vision:
            assert parameters.vision, "the spec has no names for its vision weights"
            self.encoder = Encoder(spec.vision, parameters.vision, loader, sizes)
        if spec.regions:
            self.regions = RegionHeads(spec.regions, parameters.regions, loader, sizes, self._decoder.residual)

    def forward(self, kernels: Kernels, batch: Batch, rows: RowTable, cache: Sequence[Tensor]) -> Tensor:
        """Store the step's KV. Returns the hidden state, one line for each of `batch.logits_indices`."""
        return self._decoder.forward(kernels, partial(self._embed, kernels, batch), batch, rows, cache)

    def lm_head(self, kernels: Kernels, hidden: Tensor, live: Tensor) -> None:
        self._head(kernels, hidden, self.logits[: len(hidden)], live)

    @property
    def page_bytes(self) -> int:
        """The groups share one page table, so a page has a part in each."""
        return sum(group.page_values for group in self.spec.kv_groups) * self._dtype.itemsize

    def new_cache(self, pages: int) -> list[Tensor]:
        """For each layer, [2, pages, kv_heads, PAGE_TOKENS, head_dim]."""
        groups = {layer: group for group in self.spec.kv_groups for layer in group.layers}
        shapes = [(2, pages, group.kv_heads, PAGE_TOKENS, group.head_dim) for _, group in sorted(groups.items())]
        return [self._device.buffer(shape, self._dtype) for shape in shapes]

    def _embed(self, kernels: Kernels, batch: Batch, out: Tensor) -> None:
        """Each source fills the lines of its own range of ids."""
        if self.regions:
            self.regions.embed(kernels, batch, out)
        kernels.gather(self._embedding, batch.ids, out, batch.live_tokens)
        if self.encoder:
            kernels.gather(self.encoder.features, batch.ids, out, batch.live_tokens, FEATURE_IDS)
