"""Paged attention. All the query heads of one KV head share a tile, so each page is read once for them.

Entries of one token are bound by memory. Their contexts are cut into splits of about equal length, enough to
fill the card whatever the mix of lengths, and merged afterwards. Longer entries are bound by arithmetic, and are
cut into tiles of queries. Each program works out from the entries which splits or tiles are its own.

A grid is sized for a usual step, and a program takes several pieces if there are more. Sized for the most that a
bucket can hold, it would be thousands of programs that each wait for memory only to learn that they have no work.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Batch, RowTable
from engine.kernels.triton.columns import BOTH_WAYS, COUNT, ENTRY, OFFSET, PAGE_TOKENS, PAGES, ROW, START

SPLITS_PER_PROCESSOR = 4
SHORTEST_SPLIT = tl.constexpr(128)  # tokens; below this a merge costs more than it saves
MERGED_AT_ONCE = tl.constexpr(32)
# `spans` is the number of entries that have several splits, then these for each of them.
FIRST_SPLIT, SPLITS, LINE, SPAN = map(tl.constexpr, range(4))


def attend(qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor, processors: int) -> None:
    _, _, kv_heads, _, head_dim = cache.shape
    heads, entries = out.shape[1] // head_dim, len(batch.entries)
    group, padded_dim = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
    least_lines = max(16, triton.next_power_of_2(group))
    tiling = _tiling(padded_dim, cache.dtype)
    tensors = (qkv, cache[0], cache[1], rows.cells, rows.cells.shape[1], batch.entries, entries, out)
    sizes = {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": padded_dim,
        "SCALE": math.log2(math.e) / math.sqrt(head_dim),  # scores are in base 2
        "KEYS": tiling.keys,
        "ENTRIES": max(256, triton.next_power_of_2(entries)),
    }

    if not batch.decode_only:
        lines = max(tiling.chunk_lines, least_lines)
        partial_tiles = max(min(entries, len(qkv) // 2, processors // kv_heads), 1)
        grid = (kv_heads, len(qkv) // (lines // group) + partial_tiles)
        _attend_chunks[grid](*tensors, LINES=lines, **sizes, num_warps=tiling.chunk_warps, num_stages=3)

    wanted = triton.cdiv(SPLITS_PER_PROCESSOR * processors, kv_heads)
    splits = wanted + entries  # each entry may round its share up
    merged = min(entries, wanted)  # an entry with several splits has more than a `wanted`th of the tokens
    partials = qkv.new_empty((splits, heads, head_dim), dtype=torch.float32)
    log_sums = qkv.new_empty((splits, heads), dtype=torch.float32)
    spans = qkv.new_empty(1 + merged * SPAN.value, dtype=torch.int32)
    _attend_splits[(kv_heads, wanted + merged)](
        *tensors, partials, log_sums, spans, wanted, LINES=least_lines, **sizes,
        num_warps=4, num_stages=tiling.split_stages, maxnreg=tiling.split_registers,
    )  # fmt: skip
    _merge[(merged, heads)](out, partials, log_sums, spans, heads, head_dim, padded_dim)


class Tiling(NamedTuple):
    """Within every card's shared memory."""

    chunk_lines: int  # of queries
    keys: int  # in a block
    chunk_warps: int = 8
    split_registers: int | None = None  # at 128 a thread, a multiprocessor holds four programs
    split_stages: int = 3  # a page's number takes half of the stages: 3 has one block on its way, and 5 has two


def _tiling(padded_dim: int, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return Tiling(16, 32 if padded_dim <= 128 else 16)
    if padded_dim <= 64:
        return Tiling(64, 64, chunk_warps=4, split_registers=128, split_stages=5)
    if padded_dim <= 128:
        return Tiling(128, 64, split_registers=128)
    return Tiling(64, 32)


@triton.jit
def _locate(shares: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Given how many pieces each entry is cut into: this one's entry, and that entry's first piece."""
    before = tl.cumsum(shares, 0) <= piece
    return tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, shares, 0))


@triton.jit
def _absorb(
    total: tl.tensor, peak: tl.tensor, mass: tl.tensor, queries: tl.tensor, last_seen: tl.tensor,
    keys: tl.tensor, values: tl.tensor, table: tl.tensor, begin: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, SCALE: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add keys `begin` to `end` to a running softmax. Every query must see the first key that it is ever given.

    Without MASKED the range is whole blocks, which every query sees.
    """
    dims = tl.arange(0, PADDED_DIM)[None, :]
    for first in range(begin, end, KEYS):
        each = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        if MASKED:
            # Masking scores is not enough: a weight of 0 on an unwritten NaN is NaN.
            page = tl.load(table + each // PAGE_TOKENS, each < end, 0)
            real = (each < end)[:, None] & (dims < HEAD_DIM)
        else:
            page = tl.load(table + each // PAGE_TOKENS)
            real = dims < HEAD_DIM
        at = ((page.to(tl.int64) * (KV_HEADS * PAGE_TOKENS) + each % PAGE_TOKENS) * HEAD_DIM)[:, None] + dims
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, real, 0.0)), input_precision="ieee") * SCALE
        if MASKED:
            scores = tl.where(each[None, :] <= last_seen[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        block = tl.load(values + at, real, 0.0)
        total = tl.dot(weights.to(block.dtype), block, total * kept[:, None], input_precision="ieee")
        mass = mass * kept + tl.sum(weights, 1)
        peak = new_peak
    return total, peak, mass


@triton.jit
def _nothing_absorbed(LINES: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    total = tl.zeros((LINES, PADDED_DIM), tl.float32)
    return total, tl.full((LINES,), -float("inf"), tl.float32), tl.zeros((LINES,), tl.float32)


@triton.jit(do_not_specialize=["bucket_entries"])
def _attend_chunks(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, cells: tl.tensor, width: tl.tensor,
    entries: tl.tensor, bucket_entries: tl.tensor, out: tl.tensor,
    LINES: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, SCALE: tl.constexpr, KEYS: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = LINES // GROUP
    kv_head, every = tl.program_id(0), tl.arange(0, ENTRIES)
    keys += kv_head * (PAGE_TOKENS * HEAD_DIM)
    values += kv_head * (PAGE_TOKENS * HEAD_DIM)
    counts = tl.load(entries + every * ENTRY + COUNT, every < bucket_entries, 0)
    shares = tl.where(counts > 1, tl.cdiv(counts, TOKENS), 0)

    for tile in tl.range(tl.program_id(1), tl.sum(shares), tl.num_programs(1), disable_licm=True):
        index, first_tile = _locate(shares, tile)
        entry = entries + index * ENTRY
        start, count = tl.load(entry + START), tl.load(entry + COUNT)
        row = cells + tl.load(entry + ROW).to(tl.int64) * width
        table, both_ways = row + PAGES, tl.minimum(tl.load(row + BOTH_WAYS), start + count)
        # The last tile sees the most keys, so it goes first.
        first_token = (tl.cdiv(count, TOKENS) - 1 - (tile - first_tile)) * TOKENS
        end_token = tl.minimum(first_token + TOKENS, count)

        lines, dims = tl.arange(0, LINES), tl.arange(0, PADDED_DIM)[None, :]
        token, head = first_token + lines // GROUP, kv_head * GROUP + lines % GROUP
        real = (token < end_token)[:, None] & (dims < HEAD_DIM)
        line = (tl.load(entry + OFFSET) + token).to(tl.int64)
        queries = tl.load(qkv + ((line * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM)[:, None] + dims, real, 0.0)

        last_seen = tl.maximum(start + token, both_ways - 1)
        seen_by_all = tl.maximum(start + first_token, both_ways) // KEYS * KEYS
        seen_by_any = tl.maximum(start + end_token, both_ways)
        total, peak, mass = _nothing_absorbed(LINES, PADDED_DIM)
        total, peak, mass = _absorb(
            total, peak, mass, queries, last_seen, keys, values, table, 0, seen_by_all,
            KV_HEADS, HEAD_DIM, PADDED_DIM, SCALE, KEYS, False,
        )  # fmt: skip
        total, peak, mass = _absorb(
            total, peak, mass, queries, last_seen, keys, values, table, seen_by_all, seen_by_any,
            KV_HEADS, HEAD_DIM, PADDED_DIM, SCALE, KEYS, True,
        )  # fmt: skip
        tl.store(out + ((line * HEADS + head) * HEAD_DIM)[:, None] + dims, total / mass[:, None], real)


@triton.jit(do_not_specialize=["bucket_entries", "wanted"])
def _attend_splits(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, cells: tl.tensor, width: tl.tensor,
    entries: tl.tensor, bucket_entries: tl.tensor, out: tl.tensor,
    partials: tl.tensor, log_sums: tl.tensor, spans: tl.tensor, wanted: tl.tensor,
    LINES: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, SCALE: tl.constexpr, KEYS: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, every = tl.program_id(0), tl.arange(0, ENTRIES)
    keys += kv_head * (PAGE_TOKENS * HEAD_DIM)
    values += kv_head * (PAGE_TOKENS * HEAD_DIM)
    each_entry, in_bucket = entries + every * ENTRY, every < bucket_entries
    lengths = tl.where(tl.load(each_entry + COUNT, in_bucket, 0) == 1, tl.load(each_entry + START, in_bucket, 0) + 1, 0)
    longest = tl.maximum(tl.cdiv(tl.sum(lengths), wanted * KEYS) * KEYS, SHORTEST_SPLIT)
    shares = tl.cdiv(lengths, longest)
    if (kv_head == 0) & (tl.program_id(1) == tl.num_programs(1) - 1):  # the program with the least else to do
        _list_spans(spans, shares, tl.load(each_entry + OFFSET, in_bucket, 0))

    for split in tl.range(tl.program_id(1), tl.sum(shares), tl.num_programs(1), disable_licm=True):
        index, first_split = _locate(shares, split)
        entry = entries + index * ENTRY
        length, line = tl.load(entry + START) + 1, tl.load(entry + OFFSET).to(tl.int64)
        table = cells + tl.load(entry + ROW).to(tl.int64) * width + PAGES
        splits = tl.cdiv(length, longest)
        stride = tl.cdiv(length, splits * KEYS) * KEYS  # at most `longest`, so no split is empty
        begin = (split - first_split) * stride

        lines, dims = tl.arange(0, LINES), tl.arange(0, PADDED_DIM)[None, :]
        head = kv_head * GROUP + lines
        real = (lines < GROUP)[:, None] & (dims < HEAD_DIM)
        queries = tl.load(qkv + ((line * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM)[:, None] + dims, real, 0.0)
        total, peak, mass = _nothing_absorbed(LINES, PADDED_DIM)
        total, peak, mass = _absorb(
            total, peak, mass, queries, tl.zeros_like(lines) + length - 1, keys, values, table,
            begin, tl.minimum(begin + stride, length), KV_HEADS, HEAD_DIM, PADDED_DIM, SCALE, KEYS, True,
        )  # fmt: skip

        attended = total / mass[:, None]
        if splits == 1:
            tl.store(out + ((line * HEADS + head) * HEAD_DIM)[:, None] + dims, attended, real)
        else:
            tl.store(partials + ((split * HEADS + head) * HEAD_DIM)[:, None] + dims, attended, real)
            tl.store(log_sums + split * HEADS + head, peak + tl.log2(mass), lines < GROUP)


@triton.jit
def _list_spans(spans: tl.tensor, shares: tl.tensor, lines: tl.tensor) -> None:
    several = shares > 1
    span = spans + 1 + (tl.cumsum(several.to(tl.int32), 0) - 1) * SPAN
    tl.store(spans, tl.sum(several.to(tl.int32)))
    tl.store(span + FIRST_SPLIT, tl.cumsum(shares, 0) - shares, several)
    tl.store(span + SPLITS, shares, several)
    tl.store(span + LINE, lines, several)


@triton.jit
def _merge(
    out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, spans: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    span, head = spans + 1 + tl.program_id(0) * SPAN, tl.program_id(1)
    # A span that nobody wrote is read too, and not used: loads that wait for no other load run together.
    first_split, splits, line = tl.load(span + FIRST_SPLIT), tl.load(span + SPLITS), tl.load(span + LINE).to(tl.int64)
    if tl.program_id(0) >= tl.load(spans):
        return
    dims = tl.arange(0, PADDED_DIM)
    total = tl.zeros((PADDED_DIM,), tl.float32)
    peak, mass = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, splits, MERGED_AT_ONCE):
        each = first + tl.arange(0, MERGED_AT_ONCE)
        at = (first_split + each) * HEADS + head
        sums = tl.load(log_sums + at, each < splits, -float("inf"))
        real = (each < splits)[:, None] & (dims < HEAD_DIM)[None, :]
        parts = tl.load(partials + at[:, None] * HEAD_DIM + dims[None, :], real, 0.0)
        new_peak = tl.maximum(peak, tl.max(sums))
        weights, kept = tl.exp2(sums - new_peak), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(parts * weights[:, None], 0)
        mass = mass * kept + tl.sum(weights)
        peak = new_peak
    tl.store(out + (line * HEADS + head) * HEAD_DIM + dims, total / mass, dims < HEAD_DIM)
