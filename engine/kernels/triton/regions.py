"""Coordinates and sizes: from ids to the waves that embed them, and from the region heads' scores to ids."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Batch, RegionScores, RowTable, Samples
from engine.kernels.triton.columns import BINS, COORDINATE_IDS, LOCATES, SAMPLE, SIZE_IDS, STATE
from engine.kernels.triton.ranks import rank, token_of
from engine.kernels.triton.scores import open_draw


def fourier(ids: Tensor, coordinate_speeds: Tensor, size_speeds: Tensor, out: Tensor, live: Tensor) -> None:
    lines, width = out.shape
    _fourier[(lines,)](
        ids, coordinate_speeds, size_speeds, out, live,
        coordinate_speeds.shape[1], size_speeds.shape[1], width, triton.next_power_of_2(width),
    )  # fmt: skip


def locate(scores: RegionScores, automata: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
    _locate[(1, len(batch.draws))](
        batch.draws, batch.live_logits, rows.cells, rows.cells.shape[1], automata, out.tokens, out.states,
        scores.logits, scores.coordinates, scores.sizes, scores.logits.shape[1],
        scores.coordinate_token, scores.size_token,
    )  # fmt: skip


@triton.jit
def _waves(turns: tl.tensor, is_cosine: tl.tensor) -> tl.tensor:
    """Whole turns are dropped first, which is exact. The card's sine is then only asked about small angles."""
    rest = turns - tl.floor(turns + 0.5)
    return tl.sin(6.283185307179586 * tl.where(is_cosine, 0.25 - tl.abs(rest), rest))


@triton.jit
def _side(size_bin: tl.tensor) -> tl.tensor:
    return tl.exp2((size_bin - (BINS - 1)).to(tl.float32) * (10 / (BINS - 1)))


@triton.jit
def _fourier(
    ids: tl.tensor, coordinate_speeds: tl.tensor, size_speeds: tl.tensor, out: tl.tensor, live: tl.tensor,
    COORDINATES: tl.constexpr, SIZES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    FLAGS: tl.constexpr = 2 * (COORDINATES + SIZES)
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    token, columns = tl.load(ids + line), tl.arange(0, PADDED)
    waves = tl.zeros((PADDED,), tl.float32)
    if token >= SIZE_IDS:
        own = columns - 2 * COORDINATES
        real = (own >= 0) & (own < 2 * SIZES)
        turns = _side(token // BINS % BINS) * tl.load(size_speeds + own % SIZES, real, 0.0)
        turns += _side(token % BINS) * tl.load(size_speeds + SIZES + own % SIZES, real, 0.0)
        waves = tl.where(real, _waves(turns, own < SIZES), (columns == FLAGS + 1).to(tl.float32))
    elif token >= COORDINATE_IDS:
        turns = (token % BINS).to(tl.float32) * (1 / BINS) * tl.load(coordinate_speeds + columns % COORDINATES)
        flags = (columns == FLAGS).to(tl.float32)
        waves = tl.where(columns < 2 * COORDINATES, _waves(turns, columns < COORDINATES), flags)
    tl.store(out + line * WIDTH + columns, waves, columns < WIDTH)


@triton.jit
def _best_bin(scores: tl.tensor) -> tl.tensor:
    """A rank holds its bin whatever the score, so NaN too gives a bin that exists."""
    bins = tl.arange(0, BINS)
    return token_of(tl.max(rank(tl.load(scores + bins).to(tl.float32), bins, bins < BINS)))


@triton.jit
def _locate(
    draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor, automata: tl.tensor, tokens: tl.tensor,
    states: tl.tensor, logits: tl.tensor, coordinates: tl.tensor, sizes: tl.tensor,
    VOCAB: tl.constexpr, COORDINATE_TOKEN: tl.constexpr, SIZE_TOKEN: tl.constexpr,
) -> None:  # fmt: skip
    index, action, row, _ = open_draw(draws, live, cells, width)
    if (action != SAMPLE) | (tl.load(row + LOCATES) == 0):
        return
    token, state = tl.load(tokens + index), tl.load(row + STATE)
    if state != 0:
        choices = automata + 4 * state
        one, other = tl.load(choices), tl.load(choices + 2)
        score = tl.load(logits + index * VOCAB + one).to(tl.float32)
        other_score = tl.load(logits + index * VOCAB + other).to(tl.float32)
        other_wins = (other_score > score) | ((other_score == score) & (other < one))
        token = tl.where(other_wins, other, one)
        state = tl.load(choices + tl.where(other_wins, 3, 1))
    if token == COORDINATE_TOKEN:
        token = COORDINATE_IDS + _best_bin(coordinates + index * BINS)
    elif token == SIZE_TOKEN:
        across = sizes + index * (2 * BINS)
        token = SIZE_IDS + _best_bin(across) * BINS + _best_bin(across + BINS)
    tl.debug_barrier()  # every thread has read the token before one overwrites it
    tl.store(states + index, state)
    tl.store(tokens + index, token)
