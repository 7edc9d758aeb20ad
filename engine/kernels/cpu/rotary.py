"""Rotary positions, and the writing of the KV cache.

A page of keys is a matrix of [head_dim, PAGE_TOKENS] and a page of values one of [PAGE_TOKENS, head_dim], both
stored as `tile.place` says, so that the two products of attention read them where they lie.
"""

from torch import Tensor

from engine.kernels.arguments import UNSCALED, KvScales
from engine.kernels.cpu.elementwise import copy, copy_scaled, rms_normalise
from engine.kernels.cpu.pointers import Pointer, as_words, load, move, pointer_like, prefetch, store
from engine.kernels.cpu.tape import Calls, KernelCall, optional
from engine.kernels.cpu.tile import interleaved, place
from engine.kernels.cpu.vectors import LANES, reinterpret
from engine.kernels.interface import Batch, HeadNorms
from engine.protocol.layout import PAGE_TOKENS

TASK_TOKENS = 4  # few, so that a decoding row's pages mostly go to the thread that will attend to them


def rotate_and_store(
    qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch, scales: KvScales = UNSCALED
) -> Calls:
    kv_heads, _, head_dim = heads = heads_of(qkv, cache)
    absent = optional(None, cache)
    norm = (norms.query, norms.key, float(norms.eps)) if norms else (absent, absent, 0.0)
    pages = batch.places, cache[0], cache[1], 1 / scales.key, 1 / scales.value
    arguments = qkv, *norm, rope, batch.rope_positions, *pages, *heads
    yield KernelCall(_rotate_and_store, arguments, batch.live_tokens, len(qkv), TASK_TOKENS, kv_heads, 2 * head_dim)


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
    key_factor_bits: int,
    value_factor_bits: int,
    kv_heads: int,
    group: int,
    head_dim: int,
) -> None:
    half = head_dim // 2
    for token in range(first, last):
        page = (places[token] // PAGE_TOKENS * kv_heads + kv_head) * PAGE_TOKENS * head_dim
        offset = places[token] % PAGE_TOKENS
        if token == first or places[token] // PAGE_TOKENS != places[token - 1] // PAGE_TOKENS:
            prefetch(keys + page, PAGE_TOKENS * head_dim)  # a key has a part in every cache line of its page
        value_place = values + (page + place(values, head_dim, offset, 0))
        prefetch(value_place, head_dim << interleaved(values))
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
        rounded = pointer_like(keys, key + head_dim)
        copy_scaled(key, reinterpret(key_factor_bits), rounded, head_dim)
        if interleaved(keys):
            for at in range(half):
                move(as_words(rounded) + at, as_words(keys + page) + (at * PAGE_TOKENS + offset))
            copy_scaled(value, reinterpret(value_factor_bits), rounded, head_dim)
            for at in range(head_dim):
                move(rounded + at, value_place + 2 * at)
        else:
            for at in range(head_dim):
                move(rounded + at, keys + (page + at * PAGE_TOKENS + offset))
            copy_scaled(value, reinterpret(value_factor_bits), value_place, head_dim)


def heads_of(qkv: Tensor, cache: Tensor) -> tuple[int, int, int]:
    """The KV heads, the query heads for each of them, and head_dim."""
    _, _, kv_heads, _, head_dim = cache.shape
    return kv_heads, qkv.shape[1] // (kv_heads * head_dim) - 2, head_dim
