"""How a quantized matrix lies in memory, and what its kernels are compiled for.

A block is COLUMNS outputs, and a span is SPAN inputs. The codes of a block's span fill one slice for each of their
bits. A slice has a word for each column, and a word's four bytes belong to a quad: four inputs in a row. So where a
plane has fewer than 8 bits, the lowest bits of the bytes hold one quad, and the bits above them the next.
Only e4m3 differs: its slice is two rows of half words, each with two inputs.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch

from engine.kernels.cpu.constants import Constant
from engine.kernels.cpu.target import ByteDot, Target
from engine.kernels.quantized import TABLES, Levels, Quantized

COLUMNS = SPAN = 32
QUADS = SPAN // 4
SLICE = 4 * COLUMNS  # bytes
LARGEST = 127  # of a rounded activation
WHOLE = 1 << 40  # the size of a group or block that is a whole line


@dataclass(frozen=True)
class Layout(Constant):
    bits: int
    levels: Levels
    zero: int  # what is taken from a code, or from its entry in `table`
    parts: int  # the groups in a span; 1 if they are larger
    steps: tuple[bool, ...]  # whether the scales have steps, then whether the offsets do, if there are offsets
    dot: ByteDot | None  # None multiplies floats, and rounds no activation
    width: int  # the columns that are multiplied together
    tiled: bool  # whether the sums of a few rows stay in registers, rather than a span's weights

    @classmethod
    def of(cls, weight: Quantized, target: Target) -> Self:
        exact = weight.dtype == torch.float32 or weight.levels == "e4m3" or target.byte_dot == "portable"
        zero = round(-min(TABLES[weight.levels]) / _unit(weight.levels)) if weight.levels in TABLES else weight.zero
        parts = max(SPAN // run_of(weight.scales.group, weight.inputs), 1)
        steps = tuple(each.steps is not None for each in (weight.scales, weight.offsets) if each)
        dot, width = None if exact else target.byte_dot, target.vectors  # eight such vectors take half the registers
        tiled = dot in ("pairs", "vnni") and width < COLUMNS  # x86 would load each activation again for each strip
        return cls(weight.bits, weight.levels, zero, parts, steps, dot, COLUMNS if tiled else width, tiled)

    @property
    def offsets(self) -> bool:
        return len(self.steps) > 1

    @property
    def unit(self) -> float:
        return _unit(self.levels)

    @property
    def table(self) -> list[int]:
        """The levels as unsigned bytes, if they are not evenly spaced."""
        return [round(level / self.unit) + self.zero for level in TABLES.get(self.levels, ())]

    @property
    def top(self) -> int:
        return max(self.table, default=(1 << self.bits) - 1)

    @property
    def centre(self) -> int:
        """What the integer product takes from each code. The offsets make up for how it differs from `zero`."""
        if not self.offsets:
            return self.zero
        return 0 if self._fits_short(0) else (self.top + 1) // 2

    @property
    def flips(self) -> bool:
        """ARM multiplies signed bytes, so there 128 is taken from codes that can reach it."""
        return self.dot == "sdot" and self.top > 127

    @property
    def excess(self) -> int:
        """By how much the bytes that are multiplied exceed what they stand for."""
        return self.centre - 128 * self.flips

    @property
    def short(self) -> bool:
        """Whether a group's products are added in halves of words, which saves an instruction in three."""
        return self.dot == "pairs" and self._fits_short(self.centre) and not self.saturates

    @property
    def saturates(self) -> bool:
        """Whether two products could exceed what vpmaddubsw holds, unless the rounding prevents it."""
        return self.dot == "pairs" and 2 * self.top * LARGEST >= 1 << 15

    @property
    def record(self) -> int:
        """Bytes for a span of activations, in whole cache lines so that threads share none. See `rounding`."""
        return -(-(SPAN + 4 + 8 * self.parts) // 64) * 64 if self.dot else 4 * SPAN

    def _fits_short(self, centre: int) -> bool:
        return max(centre, self.top - centre) * LARGEST * SPAN // self.parts // 2 < 1 << 15


def run_of(size: int, inputs: int) -> int:
    """The longest power of two that such groups or blocks can be cut into."""
    return WHOLE if size >= inputs else math.gcd(size, WHOLE)


def _unit(levels: Levels) -> float:
    return 0.5 if levels == "e2m1" else 1.0
