"""Tokens that carry coordinates and sizes, and the small automata that order them."""

import math
from collections.abc import Sequence

from engine.protocol.layout import BINS, COORDINATE_IDS, SIZE_IDS
from engine.protocol.spec import RegionSpec

# name: (first state, tokens in each object). State 0 is no automaton.
AUTOMATA = {"point": (1, 2), "detect": (3, 3)}


def automata_table(spec: RegionSpec) -> list[tuple[int, int, int, int]]:
    """For each state, the two tokens that it allows, each with the state that follows. The two may be the same."""
    coordinate, size, end = spec.coordinate_token, spec.size_token, spec.end_token
    return [
        (end, 0, end, 0),
        (coordinate, 2, end, 1),  # point: x, or the end
        (coordinate, 1, coordinate, 1),  # y
        (coordinate, 4, end, 3),  # detect: x, or the end
        (coordinate, 5, coordinate, 5),  # y
        (size, 3, size, 3),
    ]


def state_after(name: str, tokens: int) -> int:
    """The state of a reply that has `tokens` tokens and has not ended."""
    first, period = AUTOMATA.get(name, (0, 1))
    return first + tokens % period


def plain_token(token: int, spec: RegionSpec) -> int:
    """The vocabulary's token that a coordinate or a size stands in for."""
    return spec.size_token if token >= SIZE_IDS else spec.coordinate_token if token >= COORDINATE_IDS else token


def is_value(token: int) -> bool:
    return COORDINATE_IDS <= token < COORDINATE_IDS + BINS or SIZE_IDS <= token < SIZE_IDS + BINS * BINS


def coordinate_token(value: float) -> int:
    return COORDINATE_IDS + _bin(value * BINS)


def size_token(width: float, height: float) -> int:
    across, down = (_bin((math.log2(max(side, 2**-10)) + 10) / 10 * (BINS - 1)) for side in (width, height))
    return SIZE_IDS + across * BINS + down


def values_of(token: int) -> Sequence[float]:
    """A coordinate's one value, or a size's width and height, as shares of the image."""
    if token < SIZE_IDS:
        return [(token - COORDINATE_IDS) / BINS]
    return [2 ** (10 * side / (BINS - 1) - 10) for side in divmod(token - SIZE_IDS, BINS)]


def _bin(place: float) -> int:
    return min(max(round(place), 0), BINS - 1)
