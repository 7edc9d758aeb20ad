"""Weights packed in the order in which they are read, and their product with a step's tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.pointers import CACHE_LINE, Pointer, load, store
from engine.kernels.cpu.tile import COLUMNS, multiply
from engine.kernels.cpu.vectors import LANES

TASK_ROWS = 96  # their inputs stay in the second-level cache while the weights pass
DEPTH = 384  # this much of a panel stays in the first-level cache while the rows pass
SHORT_LEAD = 32  # the depths by which prefetches lead when memory is the limit
SLAB_BYTES = 64 << 20


@dataclass(frozen=True)
class Packed:
    """A block of COLUMNS outputs is a left and a right panel. They lie apart: a core reads two streams faster."""

    panels: Tensor  # [2, blocks, even inputs, LANES], each panel ordered as `tile.place` says
    outputs: int
    inputs: int


class Packer:
    """Puts matrices side by side in slabs, which numpy backs with huge pages where the system has them."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor) -> Packed:
        outputs, inputs = weight.shape
        if outputs % COLUMNS or inputs % 2:
            weight = functional.pad(weight, (0, inputs % 2, 0, -outputs % COLUMNS))
        units = weight.contiguous().view(torch.int32) if weight.dtype == torch.bfloat16 else weight
        ordered = units.unflatten(0, (-1, 2, LANES)).permute(1, 0, 3, 2)
        panels = self._take(weight.nbytes).view(units.dtype).view(ordered.shape)
        # numpy, because torch's threads would go on spinning beside the kernels' own.
        np.copyto(panels.numpy(), ordered.detach().numpy())
        return Packed(panels.view(weight.dtype).view(2, panels.shape[1], -1, LANES), outputs, inputs)

    def _take(self, size: int) -> Tensor:
        if len(self._free) < size:
            slab = torch.from_numpy(np.empty(max(size, SLAB_BYTES) + CACHE_LINE, np.uint8))
            self._free = slab[-slab.data_ptr() % CACHE_LINE :]
        taken, self._free = self._free[:size], self._free[size:]
        return taken


def linear(
    first: int,
    last: int,
    block: int,
    sums: Pointer,
    x: Pointer,
    lefts: Pointer,
    rights: Pointer,
    bias: Pointer,
    out: Pointer,
    inputs: int,
    outputs: int,
) -> None:
    rows = last - first
    lead = (DEPTH if rows > 2 else SHORT_LEAD) * LANES
    for start in range(0, inputs, DEPTH):
        at = (block * (inputs + inputs % 2) + start) * LANES
        lines, left, right, depth = x + (first * inputs + start), lefts + at, rights + at, min(DEPTH, inputs - start)
        # A thread takes blocks in turn, so what follows in memory is what it reads next.
        ahead = left + lead, right + lead
        multiply(rows, lines, (inputs, 1), (left, right), LANES, depth, sums, COLUMNS, start == 0, ahead)
    for column in range(block * COLUMNS, min((block + 1) * COLUMNS, outputs), LANES):
        for row in range(first, last):
            result = load(sums + ((row - first) * COLUMNS + column % COLUMNS), LANES)
            if bias:
                result += load(bias + column, outputs - column)
            store(out + (row * outputs + column), outputs - column, result)
