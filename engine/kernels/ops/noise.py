"""Gumbel noise as a pure function of (seed, position, token). Every sampler computes these same bits."""

from typing import TypeVar

import torch
from torch import Tensor

Words = TypeVar("Words", int, Tensor)

WORD = 0xFFFFFFFF
GOLDEN = 0x9E3779B9
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B
LARGEST_UNIFORM = 1 - 2**-24  # the largest float32 below 1


def mix(x: Words) -> Words:
    """A bijection on 32-bit words in which each input bit flips about half of the output bits."""
    x = x & WORD
    x = (x ^ (x >> 16)) * MIX_FIRST & WORD
    x = (x ^ (x >> 15)) * MIX_SECOND & WORD
    return x ^ (x >> 16)


def gumbel(seed_low: int, seed_high: int, position: int, tokens: Tensor) -> Tensor:
    """Noise for the int64 `tokens`, as candidates for `position`."""
    first = mix(seed_low + position * GOLDEN)
    # Mixed again, or a seed below 2**32 would always give token 0 the bits 0, which is the largest noise.
    second = mix(seed_high + mix(first + GOLDEN))
    bits = mix(mix(tokens + first) ^ second)
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=LARGEST_UNIFORM)
    # Large noise comes from small uniforms, where float32 is dense, so rare tokens get their full share.
    return -torch.log(-torch.log1p(-uniform))
