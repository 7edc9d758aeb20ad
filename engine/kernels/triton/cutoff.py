"""min_p, top_k and top_p as one number for each draw: the lowest scaled score that may be drawn.

Nothing is sorted. `bound` finds a floor that the cut-off cannot be under, `shortlist` collects the scores above
it, usually a few hundred, and `search` bisects those. The shortlist's order varies from run to run, so
probability is summed in integers, where order changes nothing.
"""

import triton
import triton.language as tl

from engine.kernels.triton.columns import MIN_P, SAMPLE, TEMPERATURE, TOP_K, TOP_P
from engine.kernels.triton.overlap import early, follow
from engine.kernels.triton.ranks import UNRANKED, score_of
from engine.kernels.triton.scores import GROUPS, TILE, load_float, open_draw

# A line of `limits`, and one of `tallies`.
PEAK, FLOOR, CUTOFF, LIMITS = map(tl.constexpr, range(4))
LISTED, MASS, TALLIES = map(tl.constexpr, range(3))

HOPELESS = tl.constexpr(-40.0)  # noise spans less than 26, so a token this far below the best is never drawn
MASS_OF_BEST = tl.constexpr(2.0**40)


@triton.jit
def scaled(scores: tl.tensor, peak: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The best token gets exactly 0, even if its score is infinite or the temperature is all but 0."""
    return tl.where(scores == peak, 0.0, tl.div_rn(scores - peak, load_float(row + TEMPERATURE)))


@triton.jit
def is_random(action: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (action == SAMPLE) & (load_float(row + TEMPERATURE) != 0)


@triton.jit
def _filters(row: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The floor that min_p sets, top_k or 0 if it is off, and top_p."""
    top_k = tl.load(row + TOP_K)
    floor = tl.minimum(tl.maximum(tl.log(load_float(row + MIN_P)), HOPELESS), 0.0)
    return floor, tl.where((top_k > 0) & (top_k < VOCAB), top_k, 0), load_float(row + TOP_P)


@triton.jit
def _mass(values: tl.tensor) -> tl.tensor:
    return (tl.exp(values) * MASS_OF_BEST).to(tl.int64)


@early
@triton.jit
def bound(
    draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor,
    bests: tl.tensor, group_bests: tl.tensor, limits: tl.tensor, tallies: tl.tensor,
    VOCAB: tl.constexpr, TILES: tl.constexpr, PADDED_TILES: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    index, action, row, _ = open_draw(draws, live, cells, width)
    if not is_random(action, row):
        return
    tiles = tl.arange(0, PADDED_TILES)
    peak = score_of(tl.max(tl.load(bests + index * TILES + tiles, tiles < TILES, UNRANKED)))
    floor, top_k, top_p = _filters(row, VOCAB)
    if top_k > 0:
        # If k groups reach a score, so do k tokens.
        groups = tl.arange(0, PADDED_TILES * GROUPS)
        real = groups < TILES * GROUPS
        values = scaled(tl.load(group_bests + index * TILES * GROUPS + groups, real, -float("inf")), peak, row)
        step = -floor
        for _halving in range(12):
            step *= 0.5
            floor = tl.where(tl.sum((values >= floor + step).to(tl.int32)) >= top_k, floor + step, floor)
    elif top_p < 1:
        # All the tokens under this, together, have less than 1 - top_p of the best one's probability.
        floor = tl.maximum(floor, tl.log((1 - top_p) / (2 * VOCAB)))
    tl.store(limits + index * LIMITS + PEAK, peak)
    tl.store(limits + index * LIMITS + FLOOR, floor)
    tl.store(tallies + index * TALLIES + LISTED, 0)
    tl.store(tallies + index * TALLIES + MASS, 0)


@early
@triton.jit
def shortlist(
    draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor,
    scores: tl.tensor, limits: tl.tensor, tallies: tl.tensor, shortlists: tl.tensor, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    index, action, row, _ = open_draw(draws, live, cells, width)
    min_p_floor, top_k, top_p = _filters(row, VOCAB)
    if not (is_random(action, row) & ((top_k > 0) | (top_p < 1))):
        return
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = tokens < VOCAB
    values = scaled(tl.load(scores + index * VOCAB + tokens, real, 0.0), tl.load(limits + index * LIMITS + PEAK), row)
    if top_k == 0:
        mass = tl.sum(_mass(tl.where(real & (values >= min_p_floor), values, -float("inf"))))
        tl.atomic_add(tallies + index * TALLIES + MASS, mass, sem="relaxed")
    listed = real & (values >= tl.load(limits + index * LIMITS + FLOOR))
    count = tl.sum(listed.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(tallies + index * TALLIES + LISTED, count.to(tl.int64), sem="relaxed")
        tl.store(shortlists + index * VOCAB + first + tl.cumsum(listed.to(tl.int32), 0) - 1, values, listed)


@triton.jit
def _weigh(values: tl.tensor, count: tl.tensor, pivot: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """The number or mass of the values that reach `pivot`, the least of those, and the greatest of the others."""
    weight = tl.zeros((TILE,), tl.int64)
    above, below = tl.zeros((TILE,), tl.float32), tl.full((TILE,), -float("inf"), tl.float32)
    for first in range(0, count, TILE):
        each = first + tl.arange(0, TILE)
        block = tl.load(values + each, each < count, -float("inf"))
        reaches = block >= pivot
        if BY_MASS:
            weight += tl.where(reaches, _mass(block), 0)
        else:
            weight += reaches.to(tl.int64)
        above = tl.where(reaches, tl.minimum(above, block), above)
        below = tl.where(reaches, below, tl.maximum(below, block))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _bisect(values: tl.tensor, count: tl.tensor, low: tl.tensor, wanted: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """The greatest value that has `wanted` weight at or above it, or `low` if that is greater.

    Each round moves one end past the pivot and onto a value, so ties cost no extra rounds.
    """
    high = tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) * 0.5
        weight, above, below = _weigh(values, count, tl.where(middle > low, middle, high), BY_MASS)
        low = tl.where(weight >= wanted, above, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@early
@triton.jit
def search(
    draws: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor,
    limits: tl.tensor, tallies: tl.tensor, shortlists: tl.tensor, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    index, action, row, _ = open_draw(draws, live, cells, width)
    if not is_random(action, row):
        return
    _floor, top_k, top_p = _filters(row, VOCAB)
    values, cutoff = shortlists + index * VOCAB, tl.load(limits + index * LIMITS + FLOOR)
    count, mass = tl.load(tallies + index * TALLIES + LISTED).to(tl.int32), tl.load(tallies + index * TALLIES + MASS)
    if top_k > 0:
        cutoff = _bisect(values, count, cutoff, top_k, False)
        mass, _above, _below = _weigh(values, count, cutoff, True)
    if top_p < 1:
        cutoff = _bisect(values, count, cutoff, (mass.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), True)
    tl.store(limits + index * LIMITS + CUTOFF, cutoff)
