"""Quantized matrices of random codes, laid out as those that people download. For cases and timings."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.quantized import PLANES, Factors, Levels, Quantized, Rounding

_DRAWN = 1_000_003  # a prime, so that the lines of a larger tensor differ as it repeats
_USUAL_LEVELS = {"e4m3": 100.0, "e2m1": 3.0, "nonlinear": 70.0}  # root mean squares


class Layout(NamedTuple):
    bits: int
    group: int = 0  # 0 for a whole line
    levels: Levels = "linear"
    offsets: bool = False
    block: int = 0  # if its factors have two levels
    activations: Rounding = "none"
    shuffled: bool = False  # its columns are out of order
    overhead: float = 0.0  # the bits a weight that its files spend on factors


LAYOUTS = {
    "FP8": Layout(8, levels="e4m3", activations="fp8"),
    "FP8 blocks": Layout(8, 128, "e4m3", activations="fp8"),
    "W4A16": Layout(4, 128, overhead=16 / 128),
    "AWQ": Layout(4, 128, offsets=True, overhead=20 / 128),
    "W8A8": Layout(8, activations="int8"),
    "MXFP4": Layout(4, 32, "e2m1", overhead=8 / 32),
    "Q4_0": Layout(4, 32, overhead=16 / 32),
    "Q4_K": Layout(4, 32, offsets=True, block=256, overhead=128 / 256),
    "Q6_K": Layout(6, 16, block=256, overhead=144 / 256),
    "Q8_0": Layout(8, 32, overhead=16 / 32),
    "GPTQ desc_act": Layout(4, 64, offsets=True, shuffled=True, overhead=20 / 64),
    "Q5_K": Layout(5, 32, offsets=True, block=256, overhead=128 / 256),
    "IQ4_XS": Layout(4, 32, "nonlinear", block=256, overhead=64 / 256),
    "Q3_K": Layout(3, 16, block=256, overhead=112 / 256),
    "Q2_K": Layout(2, 16, offsets=True, block=256, overhead=160 / 256),
}


def random_matrix(layout: Layout, outputs: int, inputs: int, dtype: torch.dtype, seed: int = 0) -> Quantized:
    """Its product with normal values is about 1 in size."""
    generator, linear = torch.Generator().manual_seed(seed), layout.levels == "linear"
    group, middle = layout.group or inputs, 1 << layout.bits - 1

    def drawn(low: int, high: int, width: int, dtype: torch.dtype) -> Tensor:
        size = outputs * width
        values = torch.randint(low, high, (min(size, _DRAWN),), generator=generator).to(dtype)
        if dtype == torch.uint8 and layout.levels == "e4m3":
            values[values & 127 == 127] = 0  # NaN
        return values.repeat(-(-size // len(values)))[:size].view(outputs, width)

    def factors(size: float) -> Factors:
        block = layout.block or group
        values = drawn(256, 768, -(-inputs // block), torch.float32) * (size / 512)
        if layout.block:
            return Factors(values / 18, block, group, drawn(-32, 32, -(-inputs // group), torch.int8))
        return Factors(values * (1 - 2 * drawn(0, 2, values.shape[1], torch.int8)), block, group)

    planes = tuple(drawn(0, 256, -(-inputs * bits // 8), torch.uint8) for bits in PLANES[layout.bits])
    level = (1.5 if layout.offsets else 0.6) * middle if linear else _USUAL_LEVELS[layout.levels]
    scale = 1 / (level * math.sqrt(inputs))
    return Quantized(
        planes,
        layout.bits,
        inputs,
        factors(scale),
        factors(middle * scale) if layout.offsets else None,
        layout.levels,
        middle if linear and not layout.offsets else 0,
        torch.randperm(inputs, generator=generator).int() if layout.shuffled else None,
        layout.activations,
        dtype,
    )
