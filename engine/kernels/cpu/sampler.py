"""The sampler that `engine.kernels.ops.sampler` defines, one task for each draw."""

import math

from numba import float64
from torch import Tensor

from engine.kernels.cpu.compiler import inline, routine
from engine.kernels.cpu.elementary import LN2, log, log1p
from engine.kernels.cpu.pointers import Pointer, load, pointer_like, store
from engine.kernels.cpu.selection import best, mass, rank, top_k_floor
from engine.kernels.cpu.tape import Calls, KernelCall
from engine.kernels.cpu.vectors import LANES, Vector, flag_bits, floats, fma, lanes, largest, reinterpret, where
from engine.kernels.interface import Batch, RowTable, Samples
from engine.kernels.ops.noise import GOLDEN, LARGEST_UNIFORM, MIX_FIRST, MIX_SECOND
from engine.protocol import layout

LARGEST_NOISE = 23  # the smallest uniform, 2**-33, gives 22.9


def _sample_scratch(vocab: int) -> int:
    return 2 * (vocab + 2 * LANES)


def sample(logits: Tensor, masks: Tensor, rows: RowTable, batch: Batch, out: Samples) -> Calls:
    lines, vocab = logits.shape
    table = rows.cells, rows.cells.shape[1], rows.counts_column
    arguments = logits, vocab, masks, masks.shape[1], *table, batch.draws, out.tokens, out.logprobs
    yield KernelCall(_sample, arguments, batch.live_logits, lines, scratch=_sample_scratch(vocab))


def _sample(
    index: int,
    last: int,
    part: int,
    scores: Pointer,
    logits: Pointer,
    vocab: int,
    masks: Pointer,
    mask_words: int,
    table: Pointer,
    row_width: int,
    counts_column: int,
    draws: Pointer,
    tokens: Pointer,
    logprobs: Pointer,
) -> None:
    draw = draws + index * layout.DRAW
    token, position = draw[layout.DRAW_ACTION], draw[layout.DRAW_POSITION]
    if token == layout.NOTHING:
        return
    raw, cells = logits + index * vocab, table + draw[layout.DRAW_ROW] * row_width
    if token == layout.SAMPLE and vocab % LANES == 0 and _is_plainly_greedy(cells, draw):
        token = best(raw, vocab)
    elif token == layout.SAMPLE:
        counts, size = cells + counts_column, _padded(raw, vocab, scores)
        if cells[layout.PENALISED]:
            counts = _with_drafts(counts, vocab, draws, index, pointer_like(counts, scores + size + LANES))
        _adjust(scores, vocab, cells, counts, position)
        if draw[layout.DRAW_MASK] != layout.NO_MASK:
            mask = masks + draw[layout.DRAW_MASK] * mask_words
            for at in range(0, size, LANES):
                allowed = (mask[at // 32] >> at % 32 >> lanes()) & 1 == 1
                store(scores + at, LANES, where(allowed, load(scores + at, LANES), -math.inf))
        token = best(scores, size)
        if reinterpret(cells[layout.TEMPERATURE]) != 0:
            token = _draw(scores, size, scores[token], cells, position)
    tokens[index] = token
    if cells[layout.LOGPROBS] >= 0:
        top, report = min(cells[layout.LOGPROBS], vocab), logprobs + index * (1 + layout.MAX_LOGPROBS) * 2
        size = _padded(raw, vocab, scores)
        peak = float64(scores[best(scores, size)])
        log_mass = math.log(mass(scores, size, peak, -math.inf))
        report[0] = token
        if top:
            rank(scores, vocab, top, report + 2, 2)
        for at in range(0, 2 * (1 + top), 2):
            report[at + 1] = reinterpret(scores[report[at]] - peak - log_mass)


def advance(out: Samples, rows: RowTable, batch: Batch) -> Calls:
    table, entries = (rows.cells, rows.cells.shape[1], rows.counts_column), len(batch.entries)
    arguments = *table, rows.history_column, batch.entries, batch.draws, out.tokens, out.states, out.counts
    yield KernelCall(_advance, arguments, batch.live_entries, entries, grain=entries)


def _advance(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    table: Pointer,
    row_width: int,
    counts_column: int,
    history_column: int,
    entries: Pointer,
    draws: Pointer,
    tokens: Pointer,
    states: Pointer,
    counts: Pointer,
) -> None:
    for index in range(first, last):
        entry, counts[index] = entries + index * layout.ENTRY, 0
        cells = table + entry[layout.ROW] * row_width
        for line in range(entry[layout.LOGITS_OFFSET], entry[layout.LOGITS_OFFSET] + entry[layout.LOGITS_COUNT]):
            draw, token = draws + line * layout.DRAW, tokens[line]
            if draw[layout.DRAW_ACTION] != layout.SAMPLE:
                break
            cells[layout.LAST_TOKEN], cells[layout.LENGTH] = token, draw[layout.DRAW_POSITION]
            if history_column:
                cells[history_column + draw[layout.DRAW_POSITION]] = token
            if cells[layout.LOCATES]:
                cells[layout.STATE] = states[line]
            elif cells[layout.PENALISED]:
                cells[counts_column + token] += 1
            counts[index] += 1
            if token != draw[layout.DRAW_DRAFT]:
                break


@inline
def _is_plainly_greedy(cells: Pointer, draw: Pointer) -> bool:
    """Then the logits need no copy."""
    adjusted = cells[layout.PENALISED] or cells[layout.NUM_BIASES] or draw[layout.DRAW_MASK] != layout.NO_MASK
    banning = cells[layout.NUM_BANS] and draw[layout.DRAW_POSITION] < cells[layout.BANNED_UNTIL]
    return not (adjusted or banning) and reinterpret(cells[layout.TEMPERATURE]) == 0


@routine
def _padded(raw: Pointer, vocab: int, scores: Pointer) -> int:
    for at in range(0, vocab, LANES):
        store(scores + at, LANES, load(raw + at, vocab - at))
    store(scores + vocab, LANES, floats(-math.inf))
    return (vocab + LANES - 1) // LANES * LANES


@inline
def _with_drafts(counts: Pointer, vocab: int, draws: Pointer, index: int, spare: Pointer) -> Pointer:
    """The counts that the row would have after the drafts before this draw. Other tasks read its own meanwhile."""
    if not index or draws[(index - 1) * layout.DRAW + layout.DRAW_DRAFT] == layout.NO_DRAFT:
        return counts
    for token in range(vocab):
        spare[token] = counts[token]
    for earlier in range(index - 1, -1, -1):
        draft = draws[earlier * layout.DRAW + layout.DRAW_DRAFT]
        if draft == layout.NO_DRAFT:
            break
        if draft < vocab:
            spare[draft] += 1
    return spare


@inline
def _adjust(scores: Pointer, vocab: int, cells: Pointer, counts: Pointer, position: int) -> None:
    settings = pointer_like(scores, cells)
    for at in range(cells[layout.NUM_BIASES]):
        scores[cells[layout.BIAS_IDS + at]] += settings[layout.BIAS_VALUES + at]
    if cells[layout.PENALISED]:
        repetition = settings[layout.REPETITION]
        for at in range(0, vocab, LANES):
            seen = load(counts + at, vocab - at)
            if flag_bits(seen != 0):
                values, uses = load(scores + at, LANES), seen & (layout.IN_PROMPT - 1)
                values = where(seen == 0, values, where(values > 0, values / repetition, values * repetition))
                values -= settings[layout.FREQUENCY] * floats(uses) + where(uses > 0, settings[layout.PRESENCE], 0)
                store(scores + at, LANES, values)
    if position < cells[layout.BANNED_UNTIL]:
        for at in range(cells[layout.NUM_BANS]):
            scores[cells[layout.BAN_IDS + at]] = layout.BANNED


@inline
def _draw(scores: Pointer, size: int, peak: float, cells: Pointer, position: int) -> int:
    if not math.isfinite(peak):
        return 0
    settings, spare = pointer_like(scores, cells), scores + size + LANES
    temperature = settings[layout.TEMPERATURE]
    for at in range(0, size, LANES):
        store(scores + at, LANES, (load(scores + at, LANES) - peak) / temperature)
    floor = math.log(float64(settings[layout.MIN_P]))
    if 0 < cells[layout.TOP_K] < size:
        floor = top_k_floor(scores, size, floor, cells[layout.TOP_K], spare)
    first = _mix((lanes() & 0) + (cells[layout.SEED_LOW] + position * GOLDEN))
    second = _mix(_mix(first + GOLDEN) + cells[layout.SEED_HIGH])
    top_p = float64(settings[layout.TOP_P])
    needed = top_p * mass(scores, size, 0.0, floor) if top_p < 1 else math.inf
    # The edge of top-p is never looked for. A winner inside it would also win among those inside, and most are.
    while True:
        token = _winner(scores, size, floor, first, second, spare)
        if top_p >= 1 or scores[token] == 0:
            return token
        floor = float64(reinterpret(reinterpret(scores[token]) - 1))  # the next float towards 0
        if mass(scores, size, 0.0, floor) < needed:
            return token


@inline
def _winner(scores: Pointer, size: int, floor: float, first: Vector, second: Vector, spare: Pointer) -> int:
    """The largest with noise, of the scores that are not below `floor`."""
    leader, token = -math.inf, 0
    for at in range(0, size, LANES):
        values = load(scores + at, LANES)
        if not flag_bits((values >= floor) & (values + LARGEST_NOISE > leader)):
            continue
        uniform = (floats(_mix(_mix(lanes() + at + first) ^ second)) + 0.5) * 2.0**-32
        # Noise is below -log(uniform), and a float's bits are nearly its logarithm. That rules out nearly all.
        bound = fma(floats(reinterpret(uniform)), -LN2 / 2**23, 127 * LN2 + 0.01)
        if not flag_bits(values + bound >= leader):
            continue
        uniform = where(uniform > LARGEST_UNIFORM, LARGEST_UNIFORM, uniform)
        noisy = where(values >= floor, values - log(0 - log1p(0 - uniform)), -math.inf)
        if flag_bits(noisy > leader):
            store(spare, LANES, noisy)
            leader, token = largest(noisy), at + best(spare, LANES)
    return token


@inline
def _mix(x: Vector) -> Vector:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 15)) * MIX_SECOND
    return x ^ (x >> 16)
