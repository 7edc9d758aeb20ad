"""Head norms, the rotation and the store into the KV cache, in one pass over the projections."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import UNSCALED, Batch, HeadNorms, KvScales
from engine.kernels.triton.columns import PAGE_TOKENS
from engine.kernels.triton.fp8 import as_bytes, to_fp8
from engine.kernels.triton.overlap import early, follow

BLOCK_HEADS = tl.constexpr(16)


def rotate_and_store(
    qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch, scales: KvScales = UNSCALED
) -> None:
    _, _, kv_heads, _, head_dim = cache.shape
    all_heads = qkv.shape[1] // head_dim
    query_gains, key_gains, eps = (norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)
    _rotate_and_store[(len(qkv), triton.cdiv(all_heads, BLOCK_HEADS.value))](
        qkv, query_gains, key_gains, eps, rope, as_bytes(cache[0]), as_bytes(cache[1]),
        1 / scales.key, 1 / scales.value, batch.rope_positions, batch.places,
        all_heads - 2 * kv_heads, kv_heads, head_dim, triton.next_power_of_2(head_dim // 2),
    )  # fmt: skip


@triton.jit
def _gains(query: tl.tensor, key: tl.tensor, is_query: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query, real, 0.0).to(tl.float32), tl.load(key, real, 0.0).to(tl.float32))


@early
@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, query_gains: tl.tensor, key_gains: tl.tensor, eps: tl.tensor, rope: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_factor: tl.tensor, value_factor: tl.tensor,
    positions: tl.tensor, places: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """One token, and a block of its query, key and value heads, each as two halves."""
    HALF: tl.constexpr = HEAD_DIM // 2
    follow()
    token = tl.program_id(0).to(tl.int64)
    place = tl.load(places + token).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    if place < 0:
        return
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    in_head = pair < HALF
    real = (head < HEADS + 2 * KV_HEADS) & in_head
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + pair
    raw_first, raw_second = tl.load(source, real, 0.0), tl.load(source + HALF, real, 0.0)
    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if query_gains is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_DIM + eps)[:, None]
        first *= scale * _gains(query_gains + pair, key_gains + pair, is_query, in_head)
        second *= scale * _gains(query_gains + HALF + pair, key_gains + HALF + pair, is_query, in_head)
    angles = rope + position * HEAD_DIM + pair
    cos, sin = tl.load(angles, in_head, 0.0), tl.load(angles + HALF, in_head, 0.0)
    first, second = first * cos - second * sin, second * cos + first * sin

    tl.debug_barrier()  # several threads may read a value that one of them overwrites
    tl.store(source, first, real & is_query)
    tl.store(source + HALF, second, real & is_query)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    at = ((place // PAGE_TOKENS * KV_HEADS + kv_head) * PAGE_TOKENS + place % PAGE_TOKENS) * HEAD_DIM + pair
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    if keys.dtype.element_ty == tl.uint8:
        first = to_fp8(tl.where(is_value, raw_first.to(tl.float32) * value_factor, first * key_factor))
        second = to_fp8(tl.where(is_value, raw_second.to(tl.float32) * value_factor, second * key_factor))
        raw_first, raw_second = first, second
    tl.store(keys + at, first, real & is_key)
    tl.store(keys + at + HALF, second, real & is_key)
    tl.store(values + at, raw_first, real & is_value)
    tl.store(values + at + HALF, raw_second, real & is_value)
