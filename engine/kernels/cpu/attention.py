"""Rotary positions and paged attention.

A page of keys is a matrix of [head_dim, PAGE_TOKENS] and a page of values one of [PAGE_TOKENS, head_dim], both
stored as `tile.place` says, so that the two products of attention read them where they lie.
"""

import math

from torch import Tensor

from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.elementary import LOG2_E, exp2, larger
from engine.kernels.cpu.elementwise import copy, rms_normalise
from engine.kernels.cpu.pointers import Pointer, item_bytes, load, move, pointer_like, prefetch, store
from engine.kernels.cpu.tape import Calls, KernelCall, optional
from engine.kernels.cpu.tile import multiply, place, shrinkage
from engine.kernels.cpu.vectors import LANES, floats, lanes, largest, total, where
from engine.kernels.interface import UNSCALED, Batch, HeadNorms, KvScales, RowTable
from engine.protocol import layout
from engine.protocol.layout import ENTRY, PAGE_TOKENS

assert PAGE_TOKENS == LANES, "a page of keys must be one panel"

SPAN = 4 * PAGE_TOKENS  # positions whose scores are held at once, and the columns of either product
TASK_LINES = 48  # about this many queries share each pass over the pages


def rotate_and_store(
    qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch, scales: KvScales = UNSCALED
) -> Calls:
    kv_heads, _, head_dim = heads = _heads(qkv, cache)
    absent = optional(None, cache)
    norm = (norms.query, norms.key, float(norms.eps)) if norms else (absent, absent, 0.0)
    arguments = qkv, *norm, rope, batch.rope_positions, batch.places, cache[0], cache[1], *heads
    live, scratch = batch.live_tokens, 3 * head_dim
    yield KernelCall(_rotate_and_store, arguments, live, len(qkv), PAGE_TOKENS, kv_heads, scratch)


def _rotate_and_store(
    first: int,
    last: int,
    kv_head: int,
    key: Pointer,
    qkv: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    eps_bits: int,
    rope: Pointer,
    positions: Pointer,
    places: Pointer,
    keys: Pointer,
    values: Pointer,
    kv_heads: int,
    group: int,
    head_dim: int,
) -> None:
    half = head_dim // 2
    for token in range(first, last):
        heads = qkv + token * (group + 2) * kv_heads * head_dim
        cosines = rope + positions[token] * head_dim
        copy(heads + (group * kv_heads + kv_head) * head_dim, key, head_dim)
        for member in range(group + 1):
            head = heads + (kv_head * group + member) * head_dim if member < group else key
            if key_norm:
                rms_normalise(head, query_norm if member < group else key_norm, eps_bits, head, head_dim)
            for at in range(0, half, LANES):
                left = half - at
                cos, sin = load(cosines + at, left), load(cosines + half + at, left)
                low, high = load(head + at, left), load(head + half + at, left)
                store(head + at, left, low * cos - high * sin)
                store(head + half + at, left, high * cos + low * sin)
        value = heads + ((group + 1) * kv_heads + kv_head) * head_dim
        page = (places[token] // PAGE_TOKENS * kv_heads + kv_head) * PAGE_TOKENS * head_dim
        offset = places[token] % PAGE_TOKENS
        rounded = pointer_like(keys, key + head_dim)
        copy(key, rounded, head_dim)
        copy(value, rounded + head_dim, head_dim)
        for at in range(head_dim):
            move(rounded + at, keys + (page + place(keys, PAGE_TOKENS, at, offset)))
            move(rounded + (head_dim + at), values + (page + place(values, head_dim, offset, at)))


def _heads(qkv: Tensor, cache: Tensor) -> tuple[int, int, int]:
    """The KV heads, the query heads for each of them, and head_dim."""
    _, _, kv_heads, _, head_dim = cache.shape
    return kv_heads, qkv.shape[1] // (kv_heads * head_dim) - 2, head_dim


def _task_tokens(group: int) -> int:
    return max(1, TASK_LINES // group)


def _attend_scratch(group: int, head_dim: int) -> int:
    padded = head_dim + SPAN
    return _task_tokens(group) * group * (2 * padded + SPAN + 2 * LANES) + PAGE_TOKENS * padded


def attend(qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor, scales: KvScales = UNSCALED) -> Calls:
    kv_heads, group, head_dim = heads = _heads(qkv, cache)
    pages = cache[0], cache[1], rows.cells, rows.cells.shape[1]
    arguments = qkv, *pages, batch.entries, batch.live_entries, out, *heads, _task_tokens(group)
    scratch = _attend_scratch(group, head_dim)
    yield KernelCall(_attend, arguments, batch.live_tokens, len(qkv), parts=kv_heads, scratch=scratch)


def _attend(
    token: int,
    last: int,
    kv_head: int,
    scratch: Pointer,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    cells: Pointer,
    row_width: int,
    entries: Pointer,
    live_entries: Pointer,
    out: Pointer,
    kv_heads: int,
    group: int,
    head_dim: int,
    most_tokens: int,
) -> None:
    """There is a task for each token. That of every `most_tokens`-th in an entry does the work of those after it."""
    entry = _entry_of(token, entries, live_entries[0])
    before = token - entry[layout.OFFSET]
    if before % most_tokens:
        return
    count, position = min(most_tokens, entry[layout.COUNT] - before), entry[layout.START] + before
    row = cells + entry[layout.ROW] * row_width
    lines, length, page_size = count * group, max(position + count, entry[layout.VISIBLE_UNTIL]), PAGE_TOKENS * head_dim
    pages, last_page = row + layout.PAGES, (length - 1) // PAGE_TOKENS
    keys, values, page_stride = keys + kv_head * page_size, values + kv_head * page_size, kv_heads * page_size
    page_bytes, reach = page_size * item_bytes(keys), PAGE_TOKENS * LANES * item_bytes(keys)

    for index in range(min(SPAN // PAGE_TOKENS, last_page + 1)):
        prefetch(keys + pages[index] * page_stride, page_size)

    padded, scale = (head_dim + SPAN - 1) // SPAN * SPAN, shrinkage(keys) * LOG2_E / math.sqrt(head_dim)
    queries, sums, scores = scratch, scratch + lines * padded, scratch + 2 * lines * padded
    tallies = scores + lines * SPAN  # for each line, a vector of the peak score, and one that sums to the weight
    spare = pointer_like(values, tallies + 2 * LANES * lines)
    for line in range(lines):
        head = (token + line // group) * (group + 2) * kv_heads + kv_head * group + line % group
        copy(qkv + head * head_dim, queries + line * padded, head_dim)
        for at in range(0, padded, LANES):
            store(sums + line * padded + at, LANES, floats(0))
        store(tallies + 2 * LANES * line, LANES, floats(-math.inf))
        store(tallies + 2 * LANES * line + LANES, LANES, floats(0))

    for start in range(0, length, SPAN):
        size = min(SPAN, length - start)
        # While a span's keys are read its values are prefetched, and while those are read, the next span's keys.
        panels = _span(keys, pages, start // PAGE_TOKENS, last_page, page_stride)
        ahead = _span(values, pages, start // PAGE_TOKENS, last_page, page_stride)
        multiply(lines, queries, (padded, 1), panels, PAGE_TOKENS, head_dim, scores, SPAN, True, ahead, page_bytes)
        for later_by in range(count):
            visible = max(position + later_by + 1, entry[layout.VISIBLE_UNTIL]) - start
            for line in range(later_by * group, (later_by + 1) * group):
                _weigh(scores + line * SPAN, visible, scale, tallies + 2 * LANES * line, sums + line * padded, padded)
        for at in range(0, size, PAGE_TOKENS):
            index = (start + at) // PAGE_TOKENS
            page = values + pages[index] * page_stride
            later = keys + pages[min(index + SPAN // PAGE_TOKENS, last_page)] * page_stride
            if padded > head_dim:  # the last panel reads past the page, which may end the cache
                copy(page, spare, page_size)
                page = spare
            depth = min(PAGE_TOKENS, size - at)  # what lies beyond may be NaN, which no weight of 0 would cancel
            for column in range(0, padded, SPAN):
                panels = _four(page + place(page, head_dim, 0, column), place(page, head_dim, 0, LANES))
                ahead, into = _four(later + column * PAGE_TOKENS, LANES * PAGE_TOKENS), sums + column
                multiply(lines, scores + at, (SPAN, 1), panels, head_dim, depth, into, padded, False, ahead, reach)

    for line in range(lines):
        target = out + (((token + line // group) * kv_heads + kv_head) * group + line % group) * head_dim
        weight = total(load(tallies + 2 * LANES * line + LANES, LANES)) / shrinkage(values)
        for at in range(0, head_dim, LANES):
            store(target + at, head_dim - at, load(sums + line * padded + at, LANES) / weight)


@inline
def _span(cache: Pointer, pages: Pointer, first: int, last: int, stride: int) -> tuple[Pointer, ...]:
    """The last page stands in for those beyond it."""
    return (
        cache + pages[first] * stride,
        cache + pages[min(first + 1, last)] * stride,
        cache + pages[min(first + 2, last)] * stride,
        cache + pages[min(first + 3, last)] * stride,
    )


@inline
def _four(first: Pointer, apart: int) -> tuple[Pointer, ...]:
    return first, first + apart, first + 2 * apart, first + 3 * apart


@inline
def _entry_of(token: int, entries: Pointer, count: int) -> Pointer:
    while count > 1:
        half = count // 2
        if entries[half * ENTRY + layout.OFFSET] <= token:
            entries += half * ENTRY
        count -= half
    return entries


@inline
def _weigh(scores: Pointer, visible: int, scale: float, tally: Pointer, sums: Pointer, width: int) -> None:
    """Turn one query's scores into weights, and bring what it has summed so far to the new peak's scale."""
    peaks = before = load(tally, LANES)
    for at in range(0, SPAN, LANES):
        scaled = where(lanes() < max(visible - at, 0), load(scores + at, LANES) * scale, -math.inf)
        store(scores + at, LANES, scaled)
        peaks = larger(scaled, peaks)
    peak = floats(largest(peaks))
    shrink = exp2(before - peak)
    weight = load(tally + LANES, LANES) * shrink
    for at in range(0, SPAN, LANES):
        weights = exp2(load(scores + at, LANES) - peak)
        store(scores + at, LANES, weights)
        weight += weights
    store(tally, LANES, peak)
    store(tally + LANES, LANES, weight)
    for at in range(0, width, LANES):
        store(sums + at, LANES, load(sums + at, LANES) * shrink)
