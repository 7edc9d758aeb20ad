"""Finding the best scores of a vocabulary without sorting it.

A line of scores is padded with -inf to a whole number of vectors, and `size` counts the padding.
"""

import math

from numba.cpython.unsafe.numbers import trailing_zeros

from engine.kernels.cpu.compiler import inline, routine
from engine.kernels.cpu.elementary import exp, larger
from engine.kernels.cpu.pointers import Pointer, load, store
from engine.kernels.cpu.vectors import LANES, doubles, flag_bits, floats, largest, reinterpret, total, where

INFINITY_BITS = 0x7F800000


@routine
def best(scores: Pointer, size: int) -> int:
    """The first of the largest. As in torch, NaN is larger than any number."""
    peak, token = -math.inf, 0
    for at in range(0, size, LANES):
        values = load(scores + at, LANES)
        if flag_bits(values <= peak) != (1 << LANES) - 1:
            if flag_bits(values != values):
                return at + trailing_zeros(flag_bits(values != values))
            peak = largest(values)
            token = at + trailing_zeros(flag_bits(values == peak))
    return token


@routine
def rank(scores: Pointer, vocab: int, count: int, tokens: Pointer, stride: int) -> None:
    """Write the ids of the `count` largest, falling, and equal ones by rising id."""
    held = 0
    for at in range(0, vocab, LANES):
        if held == count and flag_bits(load(scores + at, LANES) <= scores[tokens[(count - 1) * stride]]) == 0xFFFF:
            continue
        for token in range(at, min(at + LANES, vocab)):
            score, slot = scores[token], held
            while slot:
                other = scores[tokens[(slot - 1) * stride]]
                if score <= other or math.isnan(other):
                    break
                if slot < count:
                    tokens[slot * stride] = tokens[(slot - 1) * stride]
                slot -= 1
            if slot < count:
                tokens[slot * stride] = token
                held = min(held + 1, count)


@routine
def mass(scores: Pointer, size: int, peak: float, floor: float) -> float:
    """The sum of exp(score - peak) over the scores that are not below `floor`."""
    sums = doubles(floats(0))
    for at in range(0, size, LANES):
        values = load(scores + at, LANES)
        if flag_bits(values < floor) != (1 << LANES) - 1:
            sums += doubles(where(values < floor, 0, exp(values - peak)))
    return total(sums)


@routine
def top_k_floor(scores: Pointer, size: int, floor: float, k: int, kept: Pointer) -> float:
    """The k-th largest of scores that are at most 0, or `floor` if that is higher."""
    # The k-th largest among the peaks of groups is a bound that leaves few scores to look at.
    groups = 0
    for start in range(0, size, LANES * LANES):
        peaks = floats(-math.inf)
        for at in range(start, min(start + LANES * LANES, size), LANES):
            peaks = larger(load(scores + at, LANES), peaks)
        store(kept + groups, LANES, peaks)
        groups += LANES
    floor = max(floor, _kth(kept, groups, k))
    return max(floor, _kth(kept, _keep(scores, size, floor, kept), k))


@inline
def _keep(scores: Pointer, size: int, floor: float, kept: Pointer) -> int:
    count = 0
    for at in range(0, size, LANES):
        flags = flag_bits(load(scores + at, LANES) >= floor)
        while flags:
            kept[count] = scores[at + trailing_zeros(flags)]
            count += 1
            flags &= flags - 1
    store(kept + count, LANES, floats(-math.inf))
    return count


@routine
def _kth(scores: Pointer, count: int, k: int) -> float:
    """The k-th largest of scores that are at most 0; -inf if there are fewer.

    Floats of one sign are ordered as their bits are, so bisecting the bits ends on one of the scores.
    """
    low, high = 0, INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        level, above = -reinterpret(middle), floats(0)
        for at in range(0, count, LANES):
            above += where(load(scores + at, LANES) >= level, 1, 0)
        if total(above) >= k:
            high = middle
        else:
            low = middle + 1
    return -float(reinterpret(low))
