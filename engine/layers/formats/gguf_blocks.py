"""GGUF's quantized types, each read from its blocks: uint8 [lines, blocks, bytes]."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.kernels.quantized import Factors, Levels, Quantized

Bytes = np.ndarray


def _q8_0(blocks: Bytes) -> Quantized:
    scale, codes = _fields(blocks, 2, 32)
    codes ^= 0x80
    return _matrix([codes], 8, _factors(scale, 32), zero=128)


def _q4_0(blocks: Bytes, levels: Levels = "linear", zero: int = 8) -> Quantized:
    scale, codes = _fields(blocks, 2, 16)
    return _matrix([_plane(codes, 4, 16)], 4, _factors(scale, 32), levels=levels, zero=zero)


def _q4_1(blocks: Bytes) -> Quantized:
    scale, least, codes = _fields(blocks, 2, 2, 16)
    return _matrix([_plane(codes, 4, 16)], 4, _factors(scale, 32), _factors(least, 32))


def _q5_0(blocks: Bytes) -> Quantized:
    scale, high, low = _fields(blocks, 2, 4, 16)
    return _matrix([_plane(low, 4, 16), high], 5, _factors(scale, 32), zero=16)


def _q5_1(blocks: Bytes) -> Quantized:
    scale, least, high, low = _fields(blocks, 2, 2, 4, 16)
    return _matrix([_plane(low, 4, 16), high], 5, _factors(scale, 32), _factors(least, 32))


def _q2_k(blocks: Bytes) -> Quantized:
    steps, codes, scale, drop = _fields(blocks, 16, 64, 2, 2)
    offsets = _factors(_negated(drop), 256, steps >> 4)
    return _matrix([_plane(codes, 2, 32)], 2, _factors(scale, 256, steps & 15), offsets)


def _q3_k(blocks: Bytes) -> Quantized:
    high, low, low_steps, high_steps, scale = _fields(blocks, 32, 64, 8, 4, 2)
    steps = (_spread(low_steps, 4) | _spread(high_steps, 2) << 4) - 32
    return _matrix([_plane(low, 2, 32), _plane(high, 1, 32)], 3, _factors(scale, 256, steps), zero=4)


def _q4_k(blocks: Bytes) -> Quantized:
    *factors, codes = _fields(blocks, 2, 2, 4, 4, 4, 128)
    return _matrix([_plane(codes, 4, 32)], 4, *_six_bit_factors(*factors))


def _q5_k(blocks: Bytes) -> Quantized:
    *factors, high, low = _fields(blocks, 2, 2, 4, 4, 4, 32, 128)
    return _matrix([_plane(low, 4, 32), _plane(high, 1, 32)], 5, *_six_bit_factors(*factors))


def _q6_k(blocks: Bytes) -> Quantized:
    low, high, steps, scale = _fields(blocks, 128, 64, 16, 2)
    return _matrix([_plane(low, 4, 64), _plane(high, 2, 32)], 6, _factors(scale, 256, steps), zero=32)


def _iq4_xs(blocks: Bytes) -> Quantized:
    scale, high_steps, low_steps, codes = _fields(blocks, 2, 2, 4, 128)
    low, high = (_spread(each[..., None], bits) for each, bits in [(low_steps, 4), (high_steps, 2)])
    steps = (low.reshape(len(blocks), -1) | high.reshape(len(blocks), -1) << 4) - 32
    return _matrix([_plane(codes, 4, 16)], 4, _factors(scale, 256, steps), levels="nonlinear")


def _mxfp4(blocks: Bytes) -> Quantized:
    exponent, codes = _fields(blocks, 1, 16)
    scale = np.maximum(exponent.astype(np.int16) << 7, 1 << 6)  # 2 ** (exponent - 127), of which the least is subnormal
    return _matrix([_plane(codes, 4, 16)], 4, Factors(_lines(scale).view(torch.bfloat16), 32, 32), levels="e2m1")


READERS: dict[str, Callable[[Bytes], Quantized]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": partial(_q4_0, levels="nonlinear", zero=0),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}


def _fields(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """A copy of each field of the blocks, [lines, blocks, size]. As records, numpy moves a field's bytes at once."""
    records = blocks.view([(str(index), f"V{size}") for index, size in enumerate(sizes)])
    return [records[str(index)].copy().view(np.uint8) for index in range(len(sizes))]


def _plane(data: Bytes, bits: int, run: int) -> Bytes:
    """Put neighbouring columns in a byte. In GGUF the lowest bits of `run` bytes come first, then the bits above."""
    together = 8 // bits
    word = np.dtype(f"<u{together}").type
    words, piece = data.reshape(-1).view(word), f"V{run // together}"
    mask = word(int.from_bytes(bytes([(1 << bits) - 1] * together)))
    # Times this, the lowest bits of each of a word's bytes line up in its highest byte.
    gather = word(sum(1 << 8 * (together - 1) - place * (8 - bits) for place in range(together)))
    plane, field = np.empty((data.size // run, together), piece), np.empty_like(words)
    for place in range(together):
        np.right_shift(words, word(place * bits), out=field)
        field &= mask
        field *= gather
        field >>= word(8 * (together - 1))
        plane[:, place] = field.astype(np.uint8).view(piece)
    return plane.view(np.uint8).reshape(data.shape)


def _spread(data: Bytes, bits: int) -> Bytes:
    """A byte for each number: first those in the lowest bits of the last dimension's bytes, then those above."""
    return np.concatenate([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)


def _six_bit_factors(scale: Bytes, drop: Bytes, first: Bytes, second: Bytes, shared: Bytes) -> tuple[Factors, Factors]:
    """Four steps have a byte's low six bits. The other four have its top two, over a nibble of a shared byte."""

    def steps(own: Bytes, nibbles: Bytes) -> Bytes:
        halves = own & 63, own >> 6 << 4 | nibbles
        return np.stack([half.view(np.uint32) for half in halves], -1).view(np.uint8)

    return _factors(scale, 256, steps(first, shared & 15)), _factors(_negated(drop), 256, steps(second, shared >> 4))


def _negated(halves: Bytes) -> Bytes:
    return halves.view(np.uint16) ^ 0x8000


def _factors(halves: Bytes, block: int, steps: Bytes | None = None) -> Factors:
    values = _lines(halves.view(np.float16))
    if steps is None:
        return Factors(values, block, block)
    return Factors(values, block, block * values.numel() // steps.size, _lines(steps.view(np.int8)))


def _matrix(
    planes: list[Bytes],
    bits: int,
    scales: Factors,
    offsets: Factors | None = None,
    levels: Levels = "linear",
    zero: int = 0,
) -> Quantized:
    inputs = scales.values.shape[1] * scales.block
    return Quantized(tuple(map(_lines, planes)), bits, inputs, scales, offsets, levels, zero)


def _lines(data: Bytes) -> Tensor:
    return torch.from_numpy(data.reshape(len(data), -1))
