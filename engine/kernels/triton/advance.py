"""From a step's samples to its rows."""

import triton
import triton.language as tl

from engine.kernels.interface import Batch, RowTable, Samples
from engine.kernels.triton.columns import (
    DRAW,
    DRAW_ACTION,
    DRAW_DRAFT,
    DRAW_POSITION,
    ENTRY,
    LAST_TOKEN,
    LENGTH,
    LOCATES,
    LOGITS_COUNT,
    LOGITS_OFFSET,
    MAX_DRAFTS,
    PENALISED,
    ROW,
    SAMPLE,
    STATE,
)
from engine.kernels.triton.overlap import early, follow

LINES = tl.constexpr(triton.next_power_of_2(1 + MAX_DRAFTS.value))


def advance(out: Samples, rows: RowTable, batch: Batch) -> None:
    _advance[(len(batch.entries),)](
        batch.entries, batch.live_entries, batch.draws, rows.cells, rows.cells.shape[1], rows.counts_column,
        rows.history_column, out.tokens, out.states, out.counts, num_warps=1,
    )  # fmt: skip


@early
@triton.jit
def _advance(
    entries: tl.tensor, live: tl.tensor, draws: tl.tensor, cells: tl.tensor, width: tl.tensor,
    counts_column: tl.tensor, history_column: tl.tensor, tokens: tl.tensor, states: tl.tensor, counts: tl.tensor,
) -> None:  # fmt: skip
    follow()
    index = tl.program_id(0)
    if index >= tl.load(live):
        return
    entry = entries + index * ENTRY
    first = tl.load(entry + LOGITS_OFFSET)
    if tl.load(draws + first * DRAW + DRAW_ACTION) != SAMPLE:
        tl.store(counts + index, 0)
        return
    lines = first + tl.arange(0, LINES)
    real = tl.arange(0, LINES) < tl.load(entry + LOGITS_COUNT)
    sampled, drafts = tl.load(tokens + lines, real, 0), tl.load(draws + lines * DRAW + DRAW_DRAFT, real, 0)
    last = tl.min(tl.where(sampled == drafts, first + LINES, lines))  # the entry's last line has no draft to equal
    row = cells + tl.load(entry + ROW).to(tl.int64) * width
    tl.store(counts + index, last - first + 1)
    tl.store(row + LAST_TOKEN, tl.load(tokens + last))
    tl.store(row + LENGTH, tl.load(draws + last * DRAW + DRAW_POSITION))
    if history_column != 0:
        tl.store(row + history_column + tl.load(draws + lines * DRAW + DRAW_POSITION, real, 0), sampled, lines <= last)
    if tl.load(row + LOCATES) != 0:
        tl.store(row + STATE, tl.load(states + last))
    elif tl.load(row + PENALISED) != 0:
        for line in range(first, last + 1):
            tl.atomic_add(row + counts_column + tl.load(tokens + line), 1, sem="relaxed")
