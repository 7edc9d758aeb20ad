"""The one layout of quantized matrices on a GPU.

    weight[line, column] = (level(code) * scale + offset) * line scale

A tile has WIDTH words of 16 bits for each line. A part is WIDTH neighbouring columns, and a tile holds as many parts as
fit, one above the other: so a shift and a mask give a whole part, in the places where the tensor cores want it, and
two weights for each instruction. A product takes a chunk of four parts at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.errors import DegasError
from engine.kernels.interface import InputForm
from engine.kernels.quantized import PLANES, Factors, Levels, Quantized
from engine.kernels.triton.gpu import Gpu

WIDTH, CHUNK = 32, 128  # columns
MOST_OUTPUTS = 256  # that a program takes. Lines are padded to a multiple, so that no load of weights needs a mask.
_SLAB = 1 << 25  # weights that are repacked at once


@dataclass(frozen=True)
class Tiles:
    low: Tensor  # int16 [tiles, padded outputs, WIDTH]: the first plane of the codes
    high: Tensor | None  # the second
    # [pairs, padded outputs, 2] in the model's dtype: each group's scale, and then its offset if there are any. A chunk
    # begins a new pair, and the halves of parts take turns if their groups are of 16.
    # None if the line scales are all that there is.
    factors: Tensor | None
    line_scales: Tensor  # float32 [padded outputs]
    columns: Tensor | None  # as in Quantized
    outputs: int
    inputs: int
    bits: int
    levels: Levels  # linear ones are centred on 0, and in 8 bits their codes are signed
    group: int  # 16, 32, 64 or 128 columns
    offsets: bool
    input_form: InputForm | None  # if the card multiplies by the codes as they are

    @property
    def arguments(self) -> tuple[Any, ...]:
        """For a kernel, before its others."""
        return self.low, self.high, self.factors, self.line_scales, len(self.line_scales)

    @property
    def constants(self) -> dict[str, Any]:
        return {"BITS": self.bits, "LEVELS": self.levels, "GROUP": self.group, "OFFSETS": self.offsets}


def tiled(weight: Quantized, gpu: Gpu) -> Tiles:
    """Factors of two levels are multiplied out, since a kernel has time for only a few instructions a weight."""
    outputs, inputs = weight.shape
    by_line = weight.scales.group >= inputs
    group = CHUNK if by_line else math.gcd(weight.scales.group, CHUNK)
    if group < 16:
        raise DegasError(
            f"the weights have a scale for each {weight.scales.group} inputs, but the GPU's kernels need a multiple of "
            "16; use --kernels reference, which is slow"
        )
    padded, chunks, like = -(-outputs // MOST_OUTPUTS) * MOST_OUTPUTS, -(-inputs // CHUNK), weight.planes[0]
    shift = (1 << weight.bits - 1) - weight.zero if weight.levels == "linear" else 0
    offsets = bool(weight.offsets or shift)
    planes = [
        like.new_zeros((-(-chunks * bits // 4), padded, WIDTH), dtype=torch.int16) for bits in PLANES[weight.bits]
    ]
    line_scales, factors = like.new_zeros(padded, dtype=torch.float32), None
    if offsets or not by_line:
        factors = like.new_zeros((chunks * -(-CHUNK // group * (1 + offsets) // 2), padded, 2), dtype=weight.dtype)
    for first in range(0, outputs, step := max(_SLAB // inputs, 1)):
        slab = weight[lines := slice(first, min(first + step, outputs))]
        codes = slab.codes() ^ (0x80 if weight.bits == 8 and weight.levels == "linear" else 0)
        for plane, bits in zip(planes, PLANES[weight.bits], strict=True):
            plane[:, lines] = _words(codes & (1 << bits) - 1, bits, len(plane))
            codes >>= bits % 8
        if factors is None:
            line_scales[lines] = slab.scales.by_group()[:, 0]
        else:
            line_scales[lines], factors[:, lines] = _pairs(slab, group, chunks * CHUNK // group, shift)
    form = None
    if not offsets and group == CHUNK and _multiplies_codes(weight, gpu):
        form = weight.activations, not by_line
    high, sizes = planes[1] if planes[1:] else None, (outputs, inputs, weight.bits)
    return Tiles(planes[0], high, factors, line_scales, weight.columns, *sizes, weight.levels, group, offsets, form)


def _multiplies_codes(weight: Quantized, gpu: Gpu) -> bool:
    if weight.dtype == torch.float32 or weight.columns is not None or weight.inputs % CHUNK or weight.bits != 8:
        return False
    if weight.levels == "e4m3":
        return weight.activations == "fp8" and gpu.capability >= (8, 9)
    return weight.activations == "int8" and gpu.capability < (10, 0)  # not every later card has fast int8 products


def _words(codes: Tensor, bits: int, tiles: int) -> Tensor:
    """From uint8 [lines, inputs], to [tiles, lines, WIDTH]."""
    together = 16 // bits
    parts = functional.pad(codes, (0, tiles * together * WIDTH - codes.shape[1])).view(-1, tiles, together, WIDTH)
    words = parts[:, :, 0].short()
    for place in range(1, together):
        words |= parts[:, :, place].short() << place * bits
    return words.transpose(0, 1)


def _pairs(weight: Quantized, group: int, groups: int, shift: int) -> tuple[Tensor, Tensor]:
    """The line scales, and [pairs, lines, 2]. Levels are `shift` lower than the checkpoint's."""

    def regrouped(factors: Factors) -> Tensor:
        own = factors.by_group()
        index = torch.arange(groups, device=own.device) * group // factors.group
        return own.index_select(1, index.clamp(max=own.shape[1] - 1))

    values = regrouped(weight.scales)
    if weight.offsets or shift:
        values = torch.stack([values, shift * values + (regrouped(weight.offsets) if weight.offsets else 0)], 2)
    elif group == CHUNK:
        values = torch.stack([values, values], 2)
    halves = max(WIDTH // group, 1)
    values = values.view(len(weight), -1, halves, values[0].numel() // groups if halves > 1 else 1).transpose(1, 2)
    values = values.reshape(len(weight), halves, -1, 2).permute(2, 1, 0, 3).flatten(0, 1)
    # A power of two rounds nothing, and keeps small scales out of float16's subnormals.
    largest = values.abs().amax((0, 2)).clamp(2.0**-100, 2.0**126).log2().ceil().exp2()
    return largest, values / largest[:, None]
