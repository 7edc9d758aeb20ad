"""Drafts from a row's own tokens, one task for each entry."""

from engine.kernels.cpu.pointers import Pointer
from engine.kernels.cpu.tape import Calls, KernelCall
from engine.kernels.interface import Batch, RowTable, Samples
from engine.protocol import layout
from engine.protocol.layout import MAX_DRAFTS


def match_ngram(out: Samples, rows: RowTable, batch: Batch, shortest: int, longest: int) -> Calls:
    table = rows.cells, rows.cells.shape[1], rows.history_column
    arguments = *table, batch.entries, out.counts, out.drafts, shortest, longest
    yield KernelCall(_match_ngram, arguments, batch.live_entries, len(batch.entries), grain=8)


def _match_ngram(
    first: int,
    after: int,
    part: int,
    scratch: Pointer,
    table: Pointer,
    row_width: int,
    history_column: int,
    entries: Pointer,
    counts: Pointer,
    drafts: Pointer,
    shortest: int,
    longest: int,
) -> None:
    for index in range(first, after):
        if not counts[index]:
            continue
        cells = table + entries[index * layout.ENTRY + layout.ROW] * row_width
        history, last = cells + history_column, cells[layout.LENGTH]
        end, best = last - 1, shortest - 1
        for candidate in range(last - 1, -1, -1):
            size = 0
            while size < longest and size <= candidate and history[candidate - size] == history[last - size]:
                size += 1
            if size > best:
                end, best = candidate, size
                if size == longest:
                    break
        for place in range(MAX_DRAFTS):
            cells[layout.DRAFTS + place] = drafts[index * MAX_DRAFTS + place] = history[end + 1 + place % (last - end)]
