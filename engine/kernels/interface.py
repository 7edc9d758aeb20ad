"""The operations that a step is made of. `reference.py` defines what each one computes.

Every operation writes into tensors that it is given and returns nothing, and whatever changes between steps
is read from the device. So a list of calls can be recorded once and replayed.

A tensor's leading size is its bucket's. `live`, one int32 on the device, says how many leading lines
matter. The others are padding: they may hold NaN, and an operation may skip or overwrite them.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Matrix = Any  # a weight of [outputs, inputs], in the form that `Kernels.pack` gave it


@dataclass(frozen=True)
class RowTable:
    """All that the device keeps about running requests. See `engine.protocol.layout` for the columns."""

    cells: Tensor  # [rows, width] int32, contiguous
    counts_column: int  # where the penalty counts begin; they run to the row's end


@dataclass(frozen=True)
class Batch:
    """A step's inputs as `prepare` unpacks them, cut to a bucket's sizes. All are int32.

    A pad entry is all 0. Pad draws are left as they were.
    """

    live_entries: Tensor  # [1]
    live_tokens: Tensor  # [1]
    live_logits: Tensor  # [1]
    entries: Tensor  # [entries, ENTRY]; START is a position, never FROM_ROW
    logits_indices: Tensor  # [logits] which of the step's tokens get logits; 0 for padding
    draws: Tensor  # [logits, DRAW]
    ids: Tensor  # [tokens] 0 for padding
    rope_positions: Tensor  # [tokens] for the rotation alone: attention goes by the entries; 0 for padding
    places: Tensor  # [tokens] page * PAGE_TOKENS + offset, where the token's KV goes; -1 for padding
    decode_only: bool  # no entry of any step in this bucket has more than one token


@dataclass(frozen=True)
class Samples:
    """All are int32."""

    tokens: Tensor  # [logits]
    logprobs: Tensor  # [logits, 1 + MAX_LOGPROBS, 2] (token, float bits): the chosen, then the top
    states: Tensor  # [logits] the automaton's state after the token, for rows that locate
    counts: Tensor  # [entries] how many of its tokens the row has kept


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms over each query and key head, applied before the rotation."""

    query: Tensor  # [head_dim]
    key: Tensor  # [head_dim]
    eps: float


@dataclass(frozen=True)
class RegionScores:
    logits: Tensor  # [logits, vocab]
    coordinates: Tensor  # [logits, BINS]
    sizes: Tensor  # [logits, 2 * BINS]: the width's bins, then the height's
    coordinate_token: int
    size_token: int


class Kernels(Protocol):
    name: str

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The dtype of activations and logits. Weights, norms, biases and the KV cache keep their own."""

    def pack(self, weight: Tensor) -> Matrix:
        """Lay out a weight for `linear`, once, at load."""

    def prepare(self, inputs: Tensor, rows: RowTable, batch: Batch) -> None:
        """Apply the packed inputs' clears, then its writes, then fill all of `batch`."""

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor, first: int = 0) -> None:
        """out[i] = source[indices[i] - first], cast to out's dtype. Where source has no such line, out[i] stays."""

    def rms_norm(self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor, live: Tensor) -> None:
        """x += update, if there is one; then out = norm(x) * weight."""

    def linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, live: Tensor, gelu: bool = False
    ) -> None:
        """out = x @ weight.T + bias, then GELU in its tanh form if that is asked for."""

    def silu_mul(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None:
        """out = silu(first half) * second half."""

    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch) -> None:
        """Rotate the queries in place, and put the rotated keys and the values into the cache.

        qkv is [tokens, (heads + 2 * kv_heads) * head_dim]. rope is float32 [positions, head_dim], cosines then
        sines, for pairs half a head apart. cache is [2, pages, kv_heads, PAGE_TOKENS, head_dim]; only kernels
        read it, so a set of kernels may order one page of one head as it likes.
        """

    def attend(self, qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor) -> None:
        """Causal attention of each entry's queries over its row's pages. out is [tokens, heads * head_dim].

        Unwritten parts of a page may hold NaN, and a page table holds anything past the entry's last page.
        Several entries may name one row. An entry reaches at least as far as its VISIBLE_UNTIL.
        """

    def sample(self, logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
        """Carry out each draw, and change no row. logits is [logits, vocab], masks int32 [lines, mask_words]."""

    def advance(self, out: Samples, rows: RowTable, batch: Batch) -> None:
        """Move each row that sampled on: past every draft that equals its sample, and one token more.

        An entry that samples nothing gets a count of 0.
        """

    # Only vision models use the rest.

    def normalise(self, pixels: Tensor, out: Tensor, live: Tensor) -> None:
        """uint8 to [-1, 1]. `out` may be wider than `pixels`, and gets zeros there."""

    def layer_norm(
        self,
        x: Tensor,
        updates: tuple[Tensor, ...],
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
        live: Tensor,
    ) -> None:
        """x += each of up to two updates; then out = norm(x) * weight + bias."""

    def attend_crops(self, qkv: Tensor, heads: int, patches: int, out: Tensor, live: Tensor) -> None:
        """Full attention within each run of `patches` lines. qkv is [lines, 3 * heads * head_dim]."""

    def average(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        """out[i] = the mean of the lines of source that indices[i] lists. At least one comes first, then -1s."""

    def scatter(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        """out[indices[i]] = source[i]."""

    def fourier(self, ids: Tensor, coordinate_speeds: Tensor, size_speeds: Tensor, out: Tensor, live: Tensor) -> None:
        """The waves of ids that carry values. The speeds are float32, [1, c] and [2, s].

        A line of `out` has c cosines and c sines of a coordinate, s and s of a size, a 1 if the id is a coordinate,
        and a 1 if it is a size. All else is 0.
        """

    def locate(self, scores: RegionScores, automata: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
        """Before `advance`, for rows that locate: an automaton overrules the token, and the heads give it its value.

        automata is int32 [states, 4]: two tokens, each with its next state. Of equal scores the lowest id wins.
        """
