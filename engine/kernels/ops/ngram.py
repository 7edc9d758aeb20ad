"""Drafts from a row's own tokens."""

from collections.abc import Iterator

import torch

from engine.kernels.arguments import Batch, RowTable, Samples
from engine.kernels.op import Case, Op, Timing
from engine.kernels.operands import Operands, TimingShapes, ints, junk_rows, junk_samples
from engine.kernels.ops.inputs import prepared
from engine.protocol import layout
from engine.protocol.layout import MAX_DRAFTS
from engine.protocol.spec import ModelSpec


def _match_ngram(out: Samples, rows: RowTable, batch: Batch, shortest: int, longest: int) -> None:
    """For each entry that kept a token, write the row's DRAFTS and `out.drafts`.

    They are what followed the longest earlier copy of the history's end, of `shortest` to `longest` tokens; among
    equals, the latest. If they reach the history's end they begin again. Without a copy they repeat the last token.
    """
    for entry, row in enumerate(batch.entries[: int(batch.live_entries), layout.ROW].tolist()):
        if not out.counts[entry]:
            continue
        cells, last = rows.cells[row], int(rows.cells[row, layout.LENGTH])
        history = cells[rows.history_column :][: last + 1]
        end, ends = last - 1, torch.arange(last, device=cells.device)
        for back in range(min(longest, last)):
            ends = ends[ends >= back]
            if not len(ends := ends[history[ends - back] == history[last - back]]):
                break
            if back + 1 >= shortest:
                end = int(ends[-1])
        following = end + 1 + torch.arange(MAX_DRAFTS, device=cells.device) % (last - end)
        out.drafts[entry] = cells[layout.DRAFTS : layout.DRAFTS + MAX_DRAFTS] = history[following]


def _step(histories: list[torch.Tensor]) -> tuple[Samples, RowTable, Batch]:
    """The rows come in reverse order, and a pad entry follows."""
    count = len(histories)
    rows, out = junk_rows(count, max(map(len, histories)), 1, history=True), junk_samples(count + 1, count + 1)
    batch = prepared([(count - 1 - entry, 0, 1) for entry in range(count)], rows, count + 1, count + 1)
    for entry, history in enumerate(histories):
        cells = rows.cells[count - 1 - entry]
        cells[rows.history_column :][: len(history)], cells[layout.LENGTH] = history, len(history) - 1
    return out, rows, batch


def _cases(spec: ModelSpec, make: Operands) -> Iterator[Case]:
    """No copy, a copy at the very start, a short period, and random tokens over several blocks, few or many."""
    histories = [ints([4, 5]), ints([7, 8, 9, 1, 2, 7, 8]), ints([3, 1, 2, 1, 2, 1]), ints([6, 6])]
    histories += [torch.randint(kinds, (2100,), generator=make.generator) for kinds in (2, 40, 3000, 5)]
    for shortest, longest in ((1, 16), (3, 4)):
        out, rows, batch = _step(histories)
        out.counts[len(histories) - 1] = 0
        results = {"the drafts": out.drafts, "the row table": rows.cells}
        yield Case(match_ngram.call, (out, rows, batch, shortest, longest), results)


def _timings(work: TimingShapes) -> Iterator[Timing]:
    for count in (1, work.rows):
        histories = list(torch.randint(500, (count, 4 * work.prefill)))
        yield Timing(f"{count} x {4 * work.prefill}", (*_step(histories), 1, 16), 16 * count * work.prefill)


match_ngram = Op("match_ngram", _match_ngram, _cases, _timings)
