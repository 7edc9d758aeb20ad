"""The kernels of region heads: ids that carry values into waves, and scores into such ids."""

import math

from torch import Tensor

from engine.kernels.cpu.pointers import Pointer, store
from engine.kernels.cpu.selection import best
from engine.kernels.cpu.tape import Calls, KernelCall, by_line
from engine.kernels.cpu.vectors import LANES, floats
from engine.kernels.interface import Batch, RegionScores, RowTable, Samples
from engine.protocol import layout
from engine.protocol.layout import BINS, COORDINATE_IDS, SIZE_IDS

assert BINS % LANES == 0, "`best` reads whole vectors"


def fourier(ids: Tensor, coordinate_speeds: Tensor, size_speeds: Tensor, out: Tensor, live: Tensor) -> Calls:
    speeds = coordinate_speeds, coordinate_speeds.shape[1], size_speeds, size_speeds.shape[1]
    yield by_line(_fourier, (ids, *speeds, out), out, live)


def _fourier(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    ids: Pointer,
    coordinate_speeds: Pointer,
    coordinates: int,
    size_speeds: Pointer,
    sizes: int,
    out: Pointer,
    width: int,
) -> None:
    for line in range(first, last):
        token, waves, flags = ids[line], out + line * width, 2 * (coordinates + sizes)
        for at in range(0, width, LANES):
            store(waves + at, width - at, floats(0))
        if token >= SIZE_IDS:
            across = 2.0 ** (token // BINS % BINS * (10 / (BINS - 1)) - 10)
            down = 2.0 ** (token % BINS * (10 / (BINS - 1)) - 10)
            for at in range(sizes):
                angle = 2 * math.pi * (across * size_speeds[at] + down * size_speeds[sizes + at])
                waves[2 * coordinates + at], waves[2 * coordinates + sizes + at] = math.cos(angle), math.sin(angle)
            waves[flags + 1] = 1
        elif token >= COORDINATE_IDS:
            for at in range(coordinates):
                angle = 2 * math.pi * (token % BINS / BINS * coordinate_speeds[at])
                waves[at], waves[coordinates + at] = math.cos(angle), math.sin(angle)
            waves[flags] = 1


def locate(scores: RegionScores, automata: Tensor, rows: RowTable, batch: Batch, out: Samples) -> Calls:
    heads = scores.coordinates, scores.sizes, scores.coordinate_token, scores.size_token
    table = rows.cells, rows.cells.shape[1]
    arguments = scores.logits, scores.logits.shape[1], *heads, automata, *table, batch.draws, out.tokens, out.states
    yield KernelCall(_locate, arguments, batch.live_logits, len(batch.draws), grain=len(batch.draws))


def _locate(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    logits: Pointer,
    vocab: int,
    coordinates: Pointer,
    sizes: Pointer,
    coordinate_token: int,
    size_token: int,
    automata: Pointer,
    table: Pointer,
    row_width: int,
    draws: Pointer,
    tokens: Pointer,
    states: Pointer,
) -> None:
    for index in range(first, last):
        draw = draws + index * layout.DRAW
        cells, token = table + draw[layout.DRAW_ROW] * row_width, tokens[index]
        if draw[layout.DRAW_ACTION] != layout.SAMPLE or not cells[layout.LOCATES]:
            continue
        states[index] = 0
        if cells[layout.STATE]:
            edge = automata + 4 * cells[layout.STATE]
            score, other_score = logits[index * vocab + edge[0]], logits[index * vocab + edge[2]]
            if other_score > score or (other_score == score and edge[2] < edge[0]):
                edge += 2
            token, states[index] = edge[0], edge[1]
        if token == coordinate_token:
            token = COORDINATE_IDS + best(coordinates + index * BINS, BINS)
        elif token == size_token:
            across = sizes + index * 2 * BINS
            token = SIZE_IDS + best(across, BINS) * BINS + best(across + BINS, BINS)
        tokens[index] = token
