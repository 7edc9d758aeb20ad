"""From a step's packed inputs to the row table and the batch. Each phase is a launch, which is what orders them."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Batch, RowTable
from engine.kernels.triton.columns import (
    ACTION,
    COUNT,
    ENTRY,
    FROM_ROW,
    HEADER,
    LAST_TOKEN,
    LENGTH,
    MASK,
    NO_MASK,
    NOTHING,
    NUM_CLEARS,
    NUM_ENTRIES,
    NUM_TOKENS,
    NUM_WRITES,
    OFFSET,
    PAGE_TOKENS,
    PAGES,
    ROW,
    START,
)
from engine.kernels.triton.overlap import early, follow, let_next_start

BLOCK = tl.constexpr(512)
PROGRAMS = 64  # for clears and writes, whose numbers only the device knows


def prepare(inputs: Tensor, rows: RowTable, batch: Batch) -> None:
    width, entries, tokens = rows.cells.shape[1], len(batch.entries), len(batch.ids)
    _clear[(PROGRAMS,)](inputs, rows.cells, width, rows.counts_column)
    _write[(PROGRAMS,)](inputs, rows.cells)
    _unpack[(max(entries, triton.cdiv(tokens, BLOCK.value)),)](
        inputs, rows.cells, width, batch.live_entries, batch.live_tokens, batch.entries, batch.last,
        batch.ids, batch.positions, batch.places, entries, tokens,
    )  # fmt: skip


@triton.jit
def _clears(inputs: tl.tensor) -> tl.tensor:
    return inputs + HEADER + tl.load(inputs + NUM_ENTRIES) * ENTRY + tl.load(inputs + NUM_TOKENS)


@triton.jit
def _clear(inputs: tl.tensor, cells: tl.tensor, width: tl.tensor, counts_column: tl.tensor) -> None:
    let_next_start()
    clears = _clears(inputs)
    for index in range(tl.load(inputs + NUM_CLEARS)):
        row = cells + tl.load(clears + index).to(tl.int64) * width
        for first in range(counts_column + tl.program_id(0) * BLOCK, width, tl.num_programs(0) * BLOCK):
            columns = first + tl.arange(0, BLOCK)
            tl.store(row + columns, 0, columns < width)


@early
@triton.jit
def _write(inputs: tl.tensor, cells: tl.tensor) -> None:
    follow()
    writes = _clears(inputs) + tl.load(inputs + NUM_CLEARS)
    count = tl.load(inputs + NUM_WRITES)
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        each = first + tl.arange(0, BLOCK)
        real = each < count
        tl.store(cells + tl.load(writes + 2 * each, real, 0), tl.load(writes + 2 * each + 1, real, 0), real)


@early
@triton.jit(do_not_specialize=["bucket_entries", "bucket_tokens"])
def _unpack(
    inputs: tl.tensor, cells: tl.tensor, width: tl.tensor, live_entries: tl.tensor, live_tokens: tl.tensor,
    entries: tl.tensor, last: tl.tensor, ids: tl.tensor, positions: tl.tensor, places: tl.tensor,
    bucket_entries: tl.tensor, bucket_tokens: tl.tensor,
) -> None:  # fmt: skip
    """Program i fills entry i with its tokens, and whatever is padding in the i-th block of tokens."""
    follow()
    index = tl.program_id(0)
    num_entries, num_tokens = tl.load(inputs + NUM_ENTRIES), tl.load(inputs + NUM_TOKENS)
    if index == 0:
        tl.store(live_entries, num_entries)
        tl.store(live_tokens, num_tokens)

    block = index * BLOCK + tl.arange(0, BLOCK)
    padding = (block >= num_tokens) & (block < bucket_tokens)
    tl.store(ids + block, 0, padding)
    tl.store(positions + block, 0, padding)
    tl.store(places + block, -1, padding)
    if index >= bucket_entries:
        return

    live = index < num_entries
    packed = inputs + HEADER + index * ENTRY
    row_index = tl.load(packed + ROW, live, 0)
    start = tl.load(packed + START, live, 0)
    count = tl.load(packed + COUNT, live, 0)
    offset = tl.load(packed + OFFSET, live, num_tokens)
    row = cells + row_index.to(tl.int64) * width
    decodes = start == FROM_ROW
    start = tl.load(row + LENGTH, decodes, start)
    last_token = tl.load(row + LAST_TOKEN, decodes, 0)

    entry = entries + index * ENTRY
    tl.store(entry + ROW, row_index)
    tl.store(entry + START, start)
    tl.store(entry + COUNT, count)
    tl.store(entry + OFFSET, offset)
    tl.store(entry + ACTION, tl.load(packed + ACTION, live, NOTHING))
    tl.store(entry + MASK, tl.load(packed + MASK, live, NO_MASK))
    tl.store(last + index, tl.where(live, offset + count - 1, 0))

    tokens = inputs + HEADER + num_entries * ENTRY + offset
    for first in range(0, count, BLOCK):
        each = first + tl.arange(0, BLOCK)
        real = each < count
        position = start + each
        page = tl.load(row + PAGES + position // PAGE_TOKENS, real, 0)
        tl.store(ids + offset + each, tl.where(decodes, last_token, tl.load(tokens + each, real, 0)), real)
        tl.store(positions + offset + each, position, real)
        tl.store(places + offset + each, page * PAGE_TOKENS + position % PAGE_TOKENS, real)
