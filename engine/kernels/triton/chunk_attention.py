"""Attention for entries of several tokens, which is bound by arithmetic.

An entry is cut into tiles of queries. A short chunk after a long prefix has too few of those to fill the card, so the
prefix is split as well, and a second kernel merges the splits. A piece is one split of one tile.
"""

import triton
import triton.language as tl

from engine.kernels.triton.columns import COUNT, ENTRY, OFFSET, PAGE_TOKENS, PAGES, ROW, START, VISIBLE_UNTIL
from engine.kernels.triton.overlap import early, follow
from engine.kernels.triton.softmax import absorb, find_piece, merged, nothing_absorbed

SHORTEST_SPLIT = tl.constexpr(256)  # tokens
MERGED_LINES = tl.constexpr(8)


@triton.jit
def _cuts(
    entries: tl.tensor, bucket_entries: tl.tensor, wanted: tl.tensor,
    TOKENS: tl.constexpr, KEYS: tl.constexpr, ENTRIES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each entry's pieces and splits, and the most tokens of a prefix that one split has."""
    every = tl.arange(0, ENTRIES)
    each_entry, in_bucket = entries + every * ENTRY, every < bucket_entries
    starts, counts = tl.load(each_entry + START, in_bucket, 0), tl.load(each_entry + COUNT, in_bucket, 0)
    tiles = tl.where(counts > 1, tl.cdiv(counts, TOKENS), 0)
    blocks = tl.sum(tiles * tl.cdiv(starts + counts // 2, KEYS))
    longest = tl.maximum(tl.cdiv(blocks, wanted) * KEYS, SHORTEST_SPLIT)
    splits = tl.maximum(tl.cdiv(starts, longest), 1)
    return tiles * splits, splits, longest


@triton.jit
def _tile(entry: tl.tensor, piece: tl.tensor, longest: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Of an entry's piece: its first token, its split, and the number of splits."""
    splits = tl.maximum(tl.cdiv(tl.load(entry + START), longest), 1)
    # The last tile sees the most keys, so it goes first.
    return (tl.cdiv(tl.load(entry + COUNT), TOKENS) - 1 - piece // splits) * TOKENS, piece % splits, splits


@early
@triton.jit(do_not_specialize=["bucket_entries", "wanted"])
def attend_chunks(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, scale: tl.tensor, value_scale: tl.tensor,
    cells: tl.tensor, width: tl.tensor, entries: tl.tensor, bucket_entries: tl.tensor, out: tl.tensor,
    partials: tl.tensor, log_sums: tl.tensor, wanted: tl.tensor,
    LINES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = LINES // GROUP
    follow()
    kv_head = tl.program_id(0)
    keys += kv_head * (PAGE_TOKENS * HEAD_DIM)
    values += kv_head * (PAGE_TOKENS * HEAD_DIM)
    shares, every_splits, longest = _cuts(entries, bucket_entries, wanted, TOKENS, KEYS, ENTRIES)

    for piece in tl.range(tl.program_id(1), tl.sum(shares), tl.num_programs(1), disable_licm=True):
        index, first_piece, first_partial = find_piece(shares, every_splits, piece)
        entry = entries + index * ENTRY
        start, count = tl.load(entry + START), tl.load(entry + COUNT)
        row = cells + tl.load(entry + ROW).to(tl.int64) * width
        table, visible = row + PAGES, tl.minimum(tl.load(entry + VISIBLE_UNTIL), start + count)
        first_token, split, splits = _tile(entry, piece - first_piece, longest, TOKENS)
        end_token = tl.minimum(first_token + TOKENS, count)

        lines, dims = tl.arange(0, LINES), tl.arange(0, PADDED_DIM)[None, :]
        token, head = first_token + lines // GROUP, kv_head * GROUP + lines % GROUP
        real = (token < end_token)[:, None] & (dims < HEAD_DIM)
        line = (tl.load(entry + OFFSET) + token).to(tl.int64)
        queries = tl.load(qkv + ((line * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM)[:, None] + dims, real, 0.0)

        # Every split begins within the prefix, and the last takes the chunk's own keys too.
        stride = tl.cdiv(start, splits * KEYS) * KEYS
        begin, is_final = split * stride, split == splits - 1
        last_seen = tl.maximum(start + token, visible - 1)
        seen_by_all = tl.where(is_final, tl.maximum(start + first_token, visible) // KEYS * KEYS, begin + stride)
        seen_by_any = tl.where(is_final, tl.maximum(start + end_token, visible), seen_by_all)
        total, peak, mass = nothing_absorbed(LINES, PADDED_DIM)
        total, peak, mass = absorb(
            total, peak, mass, queries, last_seen, keys, values, table, begin, seen_by_all,
            KV_HEADS, HEAD_DIM, PADDED_DIM, scale, KEYS, False,
        )  # fmt: skip
        total, peak, mass = absorb(
            total, peak, mass, queries, last_seen, keys, values, table, seen_by_all, seen_by_any,
            KV_HEADS, HEAD_DIM, PADDED_DIM, scale, KEYS, True,
        )  # fmt: skip

        attended = total * (value_scale / mass)[:, None]
        if splits == 1:
            tl.store(out + ((line * HEADS + head) * HEAD_DIM)[:, None] + dims, attended, real)
        else:
            at = ((first_partial + piece - first_piece) * KV_HEADS + kv_head) * LINES + lines
            tl.store(partials + (at * HEAD_DIM)[:, None] + dims, attended, real)
            tl.store(log_sums + at, peak + tl.log2(mass))


@early
@triton.jit(do_not_specialize=["bucket_entries", "wanted"])
def merge_chunks(
    entries: tl.tensor, bucket_entries: tl.tensor, out: tl.tensor,
    partials: tl.tensor, log_sums: tl.tensor, wanted: tl.tensor,
    LINES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """A tile has a program for each of its splits, and these share out its lines."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = LINES // GROUP
    kv_head = tl.program_id(0)
    shares, every_splits, longest = _cuts(entries, bucket_entries, wanted, TOKENS, KEYS, ENTRIES)
    shares = tl.where(every_splits > 1, shares, 0)
    follow()

    for partial in range(tl.program_id(1), tl.sum(shares), tl.num_programs(1)):
        index, first_partial, _ = find_piece(shares, every_splits, partial)
        entry = entries + index * ENTRY
        first_token, split, splits = _tile(entry, partial - first_partial, longest, TOKENS)
        end_token = tl.minimum(first_token + TOKENS, tl.load(entry + COUNT))
        for first in range(split * MERGED_LINES, (end_token - first_token) * GROUP, splits * MERGED_LINES):
            lines, dims = first + tl.arange(0, MERGED_LINES), tl.arange(0, PADDED_DIM)[None, :]
            token, head = first_token + lines // GROUP, kv_head * GROUP + lines % GROUP
            at = ((partial - split) * KV_HEADS + kv_head) * LINES + lines
            whole = merged(partials, log_sums, at, token < end_token, splits, KV_HEADS * LINES, HEAD_DIM, PADDED_DIM)
            line = (tl.load(entry + OFFSET) + token).to(tl.int64)
            real = (token < end_token)[:, None] & (dims < HEAD_DIM)
            tl.store(out + ((line * HEADS + head) * HEAD_DIM)[:, None] + dims, whole, real)
