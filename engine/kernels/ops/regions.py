"""The operations of region heads: ids that carry values into waves, and scores into such ids."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.arguments import Batch, RegionScores, RowTable, Samples, aligned
from engine.kernels.op import Case, Op, Timing
from engine.kernels.operands import JUNK, Operands, TimingShapes, ints, junk_rows, junk_samples
from engine.kernels.ops.inputs import junk_batch
from engine.protocol import layout
from engine.protocol.automata import automata_table
from engine.protocol.layout import BINS, COORDINATE_IDS, FEATURE_IDS, SAMPLE, SIZE_IDS
from engine.protocol.spec import ModelSpec


def _fourier(ids: Tensor, coordinate_speeds: Tensor, size_speeds: Tensor, out: Tensor, live: Tensor) -> None:
    """The waves of ids that carry values. The speeds are float32, [1, c] and [2, s].

    A line of `out` has c cosines and c sines of a coordinate, s and s of a size, a 1 if the id is a coordinate,
    and a 1 if it is a size. All else is 0.
    """
    n = int(live)
    ids = ids[:n, None]
    is_size = ids >= SIZE_IDS
    is_coordinate = (ids >= COORDINATE_IDS) & ~is_size
    sizes = torch.exp2(torch.cat([ids // BINS % BINS, ids % BINS], dim=1) * (10 / (BINS - 1)) - 10)
    parts = []
    for values, speeds, kept in [(ids % BINS / BINS, coordinate_speeds, is_coordinate), (sizes, size_speeds, is_size)]:
        angles = 2 * math.pi * (values[:, :, None] * speeds).sum(1)
        parts += [angles.cos() * kept, angles.sin() * kept]
    waves = torch.cat([*parts, is_coordinate, is_size], dim=1)
    out[:n] = functional.pad(waves, (0, out.shape[1] - waves.shape[1]))


def _fourier_cases(spec: ModelSpec, make: Operands) -> Iterator[Case]:
    """Angles reach several hundred, where float32 itself is good to about 1e-3."""
    if regions := spec.regions:
        ids = [SIZE_IDS + each for each in (0, BINS * BINS - 1, 1000 * BINS + 700)]
        ids += [*(COORDINATE_IDS + each for each in (0, 777, BINS - 1)), regions.coordinate_token, FEATURE_IDS + 9]
        coordinates, sizes, live = regions.coordinate_features, regions.size_features, len(ids) if make.lines else 0
        speeds = [30 * torch.randn(shape, generator=make.generator) for shape in [(1, coordinates), (2, sizes)]]
        out = make.normal(len(ids) + 1, aligned(2 * (coordinates + sizes) + 2))
        arguments = ints([*ids, JUNK]), *speeds, out, ints([live])
        yield Case(fourier.call, arguments, {"the waves": out[:live]}, max(make.rounding, 2e-3))


def _fourier_timings(work: TimingShapes) -> Iterator[Timing]:
    assert work.moondream.regions
    coordinates, sizes = work.moondream.regions.coordinate_features, work.moondream.regions.size_features
    speeds, rows = (work.noise(1, coordinates).float(), work.noise(2, sizes).float()), work.rows
    ids, out = ints([COORDINATE_IDS + BINS // 3] * rows), work.noise(rows, aligned(2 * (coordinates + sizes) + 2))
    yield Timing(f"{rows} rows", (ids, *speeds, out, ints([rows])), out.nbytes)


fourier = Op("fourier", _fourier, _fourier_cases, _fourier_timings)


def _locate(scores: RegionScores, automata: Tensor, rows: RowTable, batch: Batch, out: Samples) -> None:
    """Before `advance`, for rows that locate: an automaton overrules the token, and the heads give it its value.

    automata is int32 [states, 4]: two tokens, each with its next state. Of equal scores the lowest id wins.
    """
    for index, (row, _, action, _, _) in enumerate(batch.draws[: int(batch.live_logits)].tolist()):
        cells = rows.cells[row]
        if action != layout.SAMPLE or not cells[layout.LOCATES]:
            continue
        token = int(out.tokens[index])
        if state := int(cells[layout.STATE]):
            token, state, other, other_state = automata[state].tolist()
            score, other_score = scores.logits[index, token], scores.logits[index, other]
            if other_score > score or (other_score == score and other < token):
                token, state = other, other_state
        if token == scores.coordinate_token:
            token = COORDINATE_IDS + int(scores.coordinates[index].argmax())
        elif token == scores.size_token:
            across, down = scores.sizes[index].view(2, BINS).argmax(1).tolist()
            token = SIZE_IDS + across * BINS + down
        out.tokens[index], out.states[index] = token, state


def _locate_cases(spec: ModelSpec, make: Operands) -> Iterator[Case]:
    """Scores are whole numbers, so the best is often tied."""
    if not spec.regions:
        return
    coordinate, size, end = spec.regions.coordinate_token, spec.regions.size_token, spec.regions.end_token
    # (LOCATES, STATE, ACTION, the sampler's token, the end's lead over a coordinate)
    kinds = [(1, state, SAMPLE, 9, lead) for state in (1, 3) for lead in (-1, 0, 1)]
    kinds += [(1, state, SAMPLE, size, 1) for state in (2, 4, 5)]
    kinds += [(1, 0, SAMPLE, token, 0) for token in (coordinate, size, 9)]
    kinds += [(0, 3, SAMPLE, coordinate, 0), (1, 4, layout.NOTHING, size, 0), (1, 4, coordinate, coordinate, 0)]
    kinds += [(1, 4, SAMPLE, 9, 0)]  # past the live draws, left by an earlier step
    lines = len(kinds)
    rows, batch = junk_rows(lines, layout.PAGE_TOKENS, spec.vocab), junk_batch(lines, lines, lines)
    logits, out = make.normal(lines, spec.vocab), junk_samples(lines, lines)
    batch.live_logits.fill_(lines - 1 if make.lines else 0)
    for index, (locates, state, action, token, lead) in enumerate(kinds):
        row = lines - 1 - index
        batch.draws[index], out.tokens[index] = ints([row, 6, action, layout.NO_MASK, layout.NO_DRAFT]), token
        rows.cells[row, [layout.LOCATES, layout.STATE]] = ints([locates, state])
        logits[index, coordinate], logits[index, end] = -2, -2 + lead
    coordinates, sizes = (make.normal(lines, bins).round() - 5 for bins in (BINS, 2 * BINS))
    scores = RegionScores(logits, coordinates, sizes, coordinate, size)
    arguments = scores, torch.tensor(automata_table(spec.regions), dtype=torch.int32), rows, batch, out
    yield Case(
        locate.call, arguments, {"the tokens": out.tokens, "the states": out.states, "the row table": rows.cells}
    )


def _locate_timings(work: TimingShapes) -> Iterator[Timing]:
    for case in locate.cases(work.moondream, Operands(work.noise.dtype)):
        sizes = case.arguments[0].sizes
        yield Timing(f"{len(sizes)} rows", case.arguments, sizes.nbytes)


locate = Op("locate", _locate, _locate_cases, _locate_timings)
