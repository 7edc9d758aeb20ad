"""Moving rows on, once a step's tokens are chosen."""

from collections.abc import Iterator

import torch

from engine.kernels.arguments import Batch, RowTable, Samples
from engine.kernels.op import Case, Op, Timing
from engine.kernels.operands import Operands, TimingShapes, ints, junk_rows, junk_samples
from engine.kernels.ops.inputs import even_step, prepared
from engine.protocol import layout
from engine.protocol.layout import MAX_DRAFTS, PAGE_TOKENS
from engine.protocol.spec import ModelSpec


def _advance(out: Samples, rows: RowTable, batch: Batch) -> None:
    """Move each row that sampled on: past every draft that equals its sample, and one token more.

    An entry that samples nothing gets a count of 0.
    """
    draws = batch.draws[: int(batch.live_logits)].tolist()
    for entry, first in enumerate(batch.entries[: int(batch.live_entries), layout.LOGITS_OFFSET].tolist()):
        out.counts[entry] = 0
        for line, (row, position, action, _, draft) in enumerate(draws[first:], first):
            if action != layout.SAMPLE:
                break
            cells, token = rows.cells[row], int(out.tokens[line])
            cells[layout.LAST_TOKEN], cells[layout.LENGTH] = token, position
            if rows.history_column:
                cells[rows.history_column + position] = token
            if cells[layout.LOCATES]:
                cells[layout.STATE] = out.states[line]
            elif cells[layout.PENALISED]:  # a coordinate has no count
                cells[rows.counts_column + token] += 1
            out.counts[entry] += 1
            if token != draft:
                break


def _cases(spec: ModelSpec, make: Operands) -> Iterator[Case]:
    for history in (False, True):
        yield _case(spec, make, history)


def _case(spec: ModelSpec, make: Operands, history: bool) -> Case:
    """Every count of equal drafts, a later one equal by chance, and entries that must leave their rows alone."""
    # (drafts, how many equal their samples, action, PENALISED, LOCATES)
    kinds = [(MAX_DRAFTS, equal, layout.SAMPLE, equal % 2, 0) for equal in range(MAX_DRAFTS + 1)]
    kinds += [(0, 0, action, 1, 0) for action in (layout.SAMPLE, layout.NOTHING, 1)]
    kinds += [(0, 0, layout.SAMPLE, 0, 1), (2, 2, layout.SAMPLE, 0, 0), (0, 0, layout.SAMPLE, 0, 0)]
    runs = [(len(kinds) - 1 - index, 5 + index, 1 + kind[0]) for index, kind in enumerate(kinds)]
    lines, rows = sum(count for _, _, count in runs), junk_rows(len(runs), 4 * PAGE_TOKENS, spec.vocab, history)
    batch, out = prepared(runs, rows, len(runs), lines, most_logits=1 + MAX_DRAFTS), junk_samples(len(runs), lines)
    batch.live_entries.sub_(1)
    out.tokens.random_(min(spec.vocab, 5), generator=make.generator)
    out.states.random_(5, generator=make.generator)
    for (drafts, equal, action, *settings), (row, *_), entry in zip(kinds, runs, batch.entries, strict=True):
        rows.cells[row, [layout.PENALISED, layout.LOCATES]] = ints(settings)
        draws, sampled = (each[entry[layout.LOGITS_OFFSET] :] for each in (batch.draws, out.tokens))
        draws[: 1 + drafts, layout.DRAW_ACTION] = action
        draws[:drafts, layout.DRAW_DRAFT] = sampled[:drafts] + (torch.arange(drafts) == equal)
    return Case(advance.call, (out, rows, batch), {"the counts": out.counts, "the row table": rows.cells})


def _timings(work: TimingShapes) -> Iterator[Timing]:
    out, (rows, batch) = junk_samples(work.rows, work.rows), even_step(work.rows, PAGE_TOKENS, 1)
    out.tokens.zero_()
    batch.draws[:, layout.DRAW_ACTION] = layout.SAMPLE
    yield Timing(f"{work.rows} rows", (out, rows, batch), batch.draws.nbytes)


advance = Op("advance", _advance, _cases, _timings)
