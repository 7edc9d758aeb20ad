"""Paged attention, over pages as `rotary` stores them.

A query's arithmetic is the same whatever other queries share its task, and whether or not its pages are widened first.
Where bfloat16 dots are the quicker, queries and weights are rounded for them, and bfloat16 pages are copied instead.
"""

import math

import torch
from torch import Tensor

from engine.kernels.arguments import UNSCALED, KvScales
from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.elementary import LOG2_E, exp2, larger
from engine.kernels.cpu.elementwise import copy_scaled
from engine.kernels.cpu.expansion import widen_lines
from engine.kernels.cpu.pointers import Pointer, as_words, item_bytes, load, pointer_like, prefetch, store
from engine.kernels.cpu.rotary import heads_of
from engine.kernels.cpu.tape import Calls, KernelCall
from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.tile import interleaved, multiply, place, shrinkage
from engine.kernels.cpu.vectors import LANES, floats, lanes, largest, reinterpret, total, where
from engine.kernels.interface import Batch, RowTable
from engine.protocol import layout
from engine.protocol.layout import ENTRY, PAGE_TOKENS

assert PAGE_TOKENS == LANES, "a page of keys must be one panel"

RUN = 4 * PAGE_TOKENS  # positions that are multiplied at once, and the columns of either product
SPAN = 4 * RUN  # positions whose scores are held at once
SCORES = SPAN + LANES  # between two queries' scores, so that they do not compete for sets of the cache
TASK_LINES = 72  # about this many queries share each pass over the pages
FEW_LINES = 12  # more than these repay widening a page once, rather than in each tile
TILE_LINES = TARGET.tile_rows(RUN // LANES)
ROUNDS = TARGET.bfloat16_dot

Run = tuple[Pointer, ...]  # four pages, or four panels


def attend(qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor, scales: KvScales = UNSCALED) -> Calls:
    kv_heads, group, head_dim = heads = heads_of(qkv, cache)
    pages = cache[0], cache[1], float(scales.key), float(scales.value), rows.cells, rows.cells.shape[1]
    tokens, padded = max(1, TASK_LINES // group), head_dim + RUN
    operand = (cache if ROUNDS and cache.dtype == torch.bfloat16 else qkv).new_empty(0)
    arguments = qkv, *pages, batch.entries, batch.live_entries, out, *heads, tokens, operand
    scratch = (tokens * group + TILE_LINES) * (2 * padded + SCORES + 2 * LANES) + RUN * padded
    yield KernelCall(_attend, arguments, batch.live_tokens, len(qkv), parts=kv_heads, scratch=scratch)


def _attend(
    token: int,
    last: int,
    kv_head: int,
    scratch: Pointer,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    key_scale_bits: int,
    value_scale_bits: int,
    cells: Pointer,
    row_width: int,
    entries: Pointer,
    live_entries: Pointer,
    out: Pointer,
    kv_heads: int,
    group: int,
    head_dim: int,
    most_tokens: int,
    operand: Pointer,
) -> None:
    """There is a task for each token. That of every `most_tokens`-th in an entry does the work of those after it.

    `operand` only gives the dtype of queries and weights.
    """
    entry = _entry_of(token, entries, live_entries[0])
    before = token - entry[layout.OFFSET]
    if before % most_tokens:
        return
    count, position = min(most_tokens, entry[layout.COUNT] - before), entry[layout.START] + before
    lines, length, page_size = count * group, max(position + count, entry[layout.VISIBLE_UNTIL]), PAGE_TOKENS * head_dim
    keys, values = keys + kv_head * page_size, values + kv_head * page_size
    pages = cells + (entry[layout.ROW] * row_width + layout.PAGES)
    table = pages, (length - 1) // PAGE_TOKENS, kv_heads * page_size
    run = _run(keys, table, 0)
    for index in range(min(RUN // PAGE_TOKENS, table[1] + 1)):
        prefetch(run[index], page_size)

    padded = (head_dim + RUN - 1) // RUN * RUN
    widens = lines > FEW_LINES or padded > head_dim  # a last panel would read past its page, which may end the cache
    held, reach = lines + (-lines % TILE_LINES if widens else 0), page_size * item_bytes(keys)
    queries, sums, scores = pointer_like(operand, scratch), scratch + held * padded, scratch + 2 * held * padded
    for at in range(0, 2 * held * padded, LANES):
        store(scratch + at, LANES, floats(0))
    tallies = scores + held * SCORES  # for each line, a vector of the peak score, and one that sums to the weight
    wide, side = pointer_like(operand, tallies + 2 * LANES * lines), place(operand, RUN, 0, LANES)
    scale = reinterpret(key_scale_bits) * shrinkage(keys) * LOG2_E / math.sqrt(head_dim)
    for later_by in range(count):
        head = qkv + ((token + later_by) * (group + 2) * kv_heads + kv_head * group) * head_dim
        prefetch(out + ((token + later_by) * kv_heads + kv_head) * group * head_dim, group * head_dim)
        for line in range(later_by * group, (later_by + 1) * group):
            copy_scaled(head, scale, queries + line * padded, head_dim)
            store(tallies + 2 * LANES * line, LANES, floats(-math.inf))
            store(tallies + 2 * LANES * line + LANES, LANES, floats(0))
            head += head_dim

    # While a run is read the next is prefetched. After the last comes the next head, which a thread mostly takes next.
    for start in range(0, length, SPAN):
        end = min(start + SPAN, length)
        for at in range(start, end, RUN):
            ahead = _run(keys, table, at + RUN) if at + RUN < end else _run(values, table, start)
            into, strides = scores + (at - start), (padded, 1)
            if widens:
                for index in range(len(run)):
                    widen_lines(run[index], head_dim, PAGE_TOKENS, PAGE_TOKENS, wide + index * side, RUN)
                multiply((held,), queries, strides, _four(wide, side), RUN, head_dim, into, SCORES, True, ahead, reach)
            else:
                multiply(lines, queries, strides, run, PAGE_TOKENS, head_dim, into, SCORES, True, ahead, reach)
            run = ahead
        for later_by in range(count):
            visible = max(position + later_by + 1, entry[layout.VISIBLE_UNTIL]) - start
            for line in range(later_by * group, (later_by + 1) * group):
                tally = tallies + 2 * LANES * line
                _weigh(scores + line * SCORES, end - start, visible, tally, sums + line * padded, padded, operand)
        for at in range(start, end, RUN):
            if at + RUN < length or kv_head + 1 == kv_heads:
                ahead = _run(values if at + RUN < end else keys, table, at + RUN)
            else:
                ahead = _run(keys + page_size, table, 0)
            depth = min(RUN, end - at)  # what lies beyond may be NaN, which no weight of 0 would cancel
            for column in range(0, padded, RUN):
                weights, into = pointer_like(operand, scores) + (at - start), sums + column
                strides = SCORES << interleaved(operand), 1
                for first in range(0, depth, PAGE_TOKENS):
                    page, width = run[first // PAGE_TOKENS] + place(values, head_dim, 0, column), head_dim
                    size, copy = min(PAGE_TOKENS, depth - first), wide + first * RUN
                    odd = size & interleaved(operand)
                    if widens or odd:
                        widen_lines(page, PAGE_TOKENS, min(RUN, head_dim - column), head_dim, copy, RUN)
                    if odd:
                        _clear_partners(copy + (size - 1) * RUN)
                        page, width, size = pointer_like(values, copy), RUN, size + 1
                    if widens:
                        continue
                    panels = _four(page, place(values, head_dim, 0, LANES))
                    later = _four(ahead[first // PAGE_TOKENS] + column * PAGE_TOKENS, LANES * PAGE_TOKENS)
                    part = LANES * PAGE_TOKENS * item_bytes(values)
                    multiply(lines, weights + first, strides, panels, width, size, into, padded, False, later, part)
                if widens:
                    even = depth + (depth & interleaved(operand))
                    multiply((held,), weights, strides, _four(wide, side), RUN, even, into, padded, False, ahead, reach)
            run = ahead

    for later_by in range(count):
        head = out + ((token + later_by) * kv_heads + kv_head) * group * head_dim
        for line in range(later_by * group, (later_by + 1) * group):
            weight = total(load(tallies + 2 * LANES * line + LANES, LANES))
            copy_scaled(
                sums + line * padded, reinterpret(value_scale_bits) * shrinkage(values) / weight, head, head_dim
            )
            head += head_dim


@inline
def _run(cache: Pointer, table: tuple[Pointer, int, int], position: int) -> Run:
    """The last page stands in for those beyond it."""
    (pages, last, stride), first = table, position // PAGE_TOKENS
    return (
        cache + pages[min(first, last)] * stride,
        cache + pages[min(first + 1, last)] * stride,
        cache + pages[min(first + 2, last)] * stride,
        cache + pages[min(first + 3, last)] * stride,
    )


@inline
def _four(first: Pointer, apart: int) -> Run:
    return first, first + apart, first + 2 * apart, first + 3 * apart


@inline
def _clear_partners(pairs: Pointer) -> None:
    """A dot takes two positions at once, so the last of an odd number gets zeros beside it."""
    for at in range(0, RUN, LANES):
        store(as_words(pairs) + at, LANES, load(as_words(pairs) + at, LANES) & 0xFFFF)


@inline
def _entry_of(token: int, entries: Pointer, count: int) -> Pointer:
    while count > 1:
        half = count // 2
        if entries[half * ENTRY + layout.OFFSET] <= token:
            entries += half * ENTRY
        count -= half
    return entries


@inline
def _weigh(
    scores: Pointer, size: int, visible: int, tally: Pointer, sums: Pointer, width: int, operand: Pointer
) -> None:
    """Turn one query's scores into weights, and bring what it has summed so far to the new peak's scale."""
    peaks = before = load(tally, LANES)
    whole = min(max(visible, 0), size) & -LANES
    for at in range(0, whole, LANES):
        peaks = larger(load(scores + at, LANES), peaks)
    for at in range(whole, size, LANES):
        masked = where(lanes() < max(visible - at, 0), load(scores + at, LANES), -math.inf)
        store(scores + at, LANES, masked)
        peaks = larger(masked, peaks)
    peak = floats(largest(peaks))
    shrink = exp2(before - peak)
    weight = load(tally + LANES, LANES) * shrink
    for at in range(0, size, LANES):
        weights = exp2(load(scores + at, LANES) - peak)
        store(pointer_like(operand, scores) + at, LANES, weights)
        weight += weights
    store(tally, LANES, peak)
    store(tally + LANES, LANES, weight)
    for at in range(0, width, LANES):
        store(sums + at, LANES, load(sums + at, LANES) * shrink)
