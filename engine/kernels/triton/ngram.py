"""Drafts from a row's own tokens. One program searches one row's history."""

import triton
import triton.language as tl

from engine.kernels.interface import Batch, RowTable, Samples
from engine.kernels.triton.columns import DRAFTS, ENTRY, LENGTH, MAX_DRAFTS, ROW
from engine.kernels.triton.overlap import early, follow

BLOCK = tl.constexpr(2048)
PADDED_DRAFTS = tl.constexpr(triton.next_power_of_2(MAX_DRAFTS.value))


def match_ngram(out: Samples, rows: RowTable, batch: Batch, shortest: int, longest: int) -> None:
    _match_ngram[(len(batch.entries),)](
        batch.entries, batch.live_entries, rows.cells, rows.cells.shape[1], rows.history_column,
        out.counts, out.drafts, shortest, longest, num_warps=8,
    )  # fmt: skip


@early
@triton.jit(do_not_specialize=["shortest", "longest"])
def _match_ngram(
    entries: tl.tensor, live: tl.tensor, cells: tl.tensor, width: tl.tensor, history_column: tl.tensor,
    counts: tl.tensor, drafts: tl.tensor, shortest: tl.tensor, longest: tl.tensor,
) -> None:  # fmt: skip
    follow()
    index = tl.program_id(0)
    if tl.load(counts + index, index < tl.load(live), 0) == 0:
        return
    row = cells + tl.load(entries + index * ENTRY + ROW).to(tl.int64) * width
    history, last = row + history_column, tl.load(row + LENGTH)
    end, best = last - 1, shortest
    for first in range(0, last, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        alive = (ends < last) & (tl.load(history + ends, ends < last, 0) == tl.load(history + last))
        size, latest = 1, tl.max(tl.where(alive, ends, -1))
        while latest >= 0:  # `latest` is the last end in this block of a copy of `size` tokens
            end, best = tl.where(size >= best, latest, end), tl.maximum(size, best)
            alive &= ends >= tl.where(size < longest, size, last)
            alive &= tl.load(history + ends - size, alive, 0) == tl.load(history + last - size)
            size, latest = size + 1, tl.max(tl.where(alive, ends, -1))

    places = tl.arange(0, PADDED_DRAFTS)
    following = tl.load(history + end + 1 + places % (last - end))
    tl.store(row + DRAFTS + places, following, places < MAX_DRAFTS)
    tl.store(drafts + index * MAX_DRAFTS + places, following, places < MAX_DRAFTS)
