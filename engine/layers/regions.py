"""Moondream's region heads: coordinates and sizes out of the last hidden state, and back in as embeddings."""

import torch
from torch import Tensor

from engine.kernels.interface import Batch, Kernels, RegionScores, RowTable, Samples
from engine.layers.loader import Loader, aligned
from engine.protocol.automata import automata_table
from engine.protocol.layout import BINS
from engine.protocol.spec import RegionSpec


class RegionHeads:
    def __init__(self, spec: RegionSpec, width: int, loader: Loader, tokens: int, entries: int) -> None:
        def read(name: str, *shape: int) -> Tensor:
            return loader.read(f"model.region.{name}", shape)

        place, coordinates, sizes = loader.device.place, spec.coordinate_features, spec.size_features
        self.spec = spec
        self._speeds = (
            place(read("coord_features", 1, coordinates).float()),
            place(read("size_features", 2, sizes).float()),
        )
        # One matrix for both encoders, in the order of `Kernels.fourier`'s columns. Its two flags pick the bias.
        parts = [read("coord_encoder.weight", width, 2 * coordinates), read("size_encoder.weight", width, 2 * sizes)]
        parts += [read(f"{kind}_encoder.bias", width)[:, None] for kind in ("coord", "size")]
        used = 2 * (coordinates + sizes) + 2
        parts.append(parts[0].new_zeros(width, aligned(used) - used))
        self._encoder = loader.linear_of(loader.joined(parts, dim=1), None)
        self._waves = loader.buffer(tokens, aligned(used))

        self._heads = [
            (
                loader.linear({f"model.region.{kind}_decoder.fc1": spec.intermediate_size}, width),
                loader.linear({f"model.region.{kind}_decoder.fc2": bins}, spec.intermediate_size),
                loader.buffer(entries, bins),
            )
            for kind, bins in (("coord", BINS), ("size", 2 * BINS))
        ]
        self._wide = loader.buffer(entries, spec.intermediate_size)
        self._automata = place(torch.tensor(automata_table(spec), dtype=torch.int32))
        self.hidden = loader.buffer(entries, width)  # each entry's last, before the final norm

    def embed(self, kernels: Kernels, batch: Batch, out: Tensor) -> None:
        waves = self._waves[: len(out)]
        kernels.fourier(batch.ids, *self._speeds, waves, batch.live_tokens)
        self._encoder(kernels, waves, out, batch.live_tokens)

    def locate(self, kernels: Kernels, logits: Tensor, rows: RowTable, batch: Batch, samples: Samples) -> None:
        entries, live = len(logits), batch.live_logits
        wide = self._wide[:entries]
        for up, down, out in self._heads:
            up(kernels, self.hidden[:entries], wide, live, gelu=True)
            down(kernels, wide, out[:entries], live)
        coordinates, sizes = (out[:entries] for _, _, out in self._heads)
        scores = RegionScores(logits, coordinates, sizes, self.spec.coordinate_token, self.spec.size_token)
        kernels.locate(scores, self._automata, rows, batch, samples)
