"""Kernels without arithmetic. They keep the rows' positions, pick tokens at random, and charge a card's time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.devices.profiles import Profile
from engine.kernels.interface import Batch, RegionScores, RowTable, Samples
from engine.protocol import layout

_OBJECTS = 13  # an automaton takes its way out once in so many chances
_HEADS_SHARE = 0.045  # of a forward at one stream: the region heads' weights over the decoder's

Effect = Callable[[], float]  # does a kernel's bookkeeping, and returns its seconds


class SimulatedKernels:
    """A call appends its effect to `effects`. A token depends on its seed, its position and its mask alone."""

    name = "simulated"

    def __init__(self, profile: Profile) -> None:
        self.effects: list[Effect] = []
        self._profile = profile
        self._live = 0
        self._entries: list[list[int]] = []

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def _arithmetic(self, *args: Any, **kwargs: Any) -> None:
        """Its time is part of the forward's, which `prepare` charges."""

    gather = rms_norm = linear = silu_mul = rotate_and_store = attend = _arithmetic
    normalise = layer_norm = average = scatter = fourier = _arithmetic

    def attend_crops(self, qkv: Tensor, heads: int, patches: int, out: Tensor, live: Tensor) -> None:
        """A program's first call is charged for the whole encoder."""
        if not self.effects:
            lines = live.numpy()
            self.effects.append(lambda: int(lines[0]) / patches * self._profile.crop_ms / 1000)

    def prepare(self, inputs: Tensor, rows: RowTable, batch: Batch) -> None:
        words, cells = inputs.numpy(), rows.cells.numpy().reshape(-1)
        unpacked = batch.entries.numpy().reshape(-1)

        def effect() -> float:
            entries, tokens, clears, writes = words[: layout.HEADER].tolist()
            end = layout.HEADER + entries * layout.ENTRY
            unpacked[: end - layout.HEADER], self._live = words[layout.HEADER : end], entries
            if writes:
                pairs = words[end + tokens + clears :][: 2 * writes]
                cells[pairs[0::2]] = pairs[1::2]
            return self._profile.forward_seconds(entries, tokens) if entries else 0

        self.effects.append(effect)

    def sample(self, logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
        vocab, width = logits.shape[1], rows.cells.shape[1]
        cells, mask_lines = rows.cells.numpy().reshape(-1).data, masks.numpy()
        tokens, logprobs = out.tokens.numpy().data, out.logprobs.numpy()
        uniform = np.float32(-np.log(vocab)).view(np.int32)
        # Tokenizers keep their special tokens and bare bytes at the two ends of the vocabulary.
        lowest, span = vocab // 64, vocab // 2
        unpacked = batch.entries.numpy()

        def effect() -> float:
            self._entries = unpacked[: self._live].tolist()
            for entry, (row, start, count, _, token, mask) in enumerate(self._entries):
                at = row * width
                if token == layout.NOTHING:
                    continue
                if token == layout.SAMPLE:
                    position = (cells[at + layout.LENGTH] if start == layout.FROM_ROW else start) + count
                    cells[at + layout.LENGTH] = position
                    draw = hash((cells[at + layout.SEED_LOW], position)) >> 8
                    token = lowest + draw % span if mask == layout.NO_MASK else _allowed(mask_lines[mask], draw, vocab)
                tokens[entry] = token
                if cells[at + layout.LOGPROBS] >= 0:
                    logprobs[entry, :, 0] = (token + np.arange(-1, layout.MAX_LOGPROBS).clip(0)) % vocab
                    logprobs[entry, :, 1] = uniform
            return self._profile.sampling_seconds(len(self._entries)) if self._entries else 0

        self.effects.append(effect)

    def locate(self, scores: RegionScores, automata: Tensor, rows: RowTable, batch: Batch, tokens: Tensor) -> None:
        width, cells = rows.cells.shape[1], rows.cells.numpy().reshape(-1).data
        states, sampled = automata.tolist(), tokens.numpy().data

        def effect() -> float:
            for entry, (row, _, _, _, action, _) in enumerate(self._entries):
                at = row * width
                if action != layout.SAMPLE or not cells[at + layout.LOCATES]:
                    continue
                token, draw = sampled[entry], hash((cells[at + layout.LENGTH], sampled[entry])) >> 8
                if state := cells[at + layout.STATE]:
                    token, cells[at + layout.STATE] = states[state][:2] if draw % _OBJECTS else states[state][2:]
                if token == scores.coordinate_token:
                    token = layout.COORDINATE_IDS + (draw >> 8) % layout.BINS
                elif token == scores.size_token:
                    token = layout.SIZE_IDS + (draw >> 8) % layout.BINS**2
                sampled[entry] = token
            return _HEADS_SHARE * self._profile.forward_seconds(1, 1) if self._entries else 0

        self.effects.append(effect)


def _allowed(mask: np.ndarray, draw: int, vocab: int) -> int:
    (words,) = mask.astype(bool).nonzero()
    word = int(words[draw % len(words)])
    bits = int(mask[word]) & 0xFFFFFFFF
    first = (draw >> 24) % 32
    later = bits >> first << first or bits
    return min(word * 32 + (later & -later).bit_length() - 1, vocab - 1)
