"""Weights, stored in the order in which a linear layer reads them.

A block is COLUMNS outputs. A chunk is DEPTH inputs of a block, as a matrix that `tile.place` orders.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int64
from dataclasses import dataclass

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from engine.kernels.cpu import twelve_bits
from engine.kernels.cpu.compiler import compiled
from engine.kernels.cpu.memory import Slabs
from engine.kernels.cpu.pointers import Pointer
from engine.kernels.cpu.tape import kind_of, word_of
from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.twelve_bits import GROUP
from engine.kernels.cpu.vectors import LANES

PANELS = TARGET.linear_panels
COLUMNS = PANELS * LANES
DEPTH = 64  # a chunk stays in the first-level cache while the rows pass
CHUNK = DEPTH * COLUMNS
WORDS = CHUNK // 2  # of a chunk in bfloat16
PLANE_WORDS = WORDS // GROUP * LANES  # of a squeezed chunk, in each plane
MOST_PATCHES = 0.02  # for each weight. With more, twelve bits would save little.


@dataclass(frozen=True)
class Packed:
    stored: Tensor  # the chunks, or if they are squeezed, three planes: a core reads several streams faster than one
    patches: Tensor  # int32 [patches, 2]: the index of a word in its chunk, and that word
    patch_starts: Tensor  # int32 [chunks + 1]; empty unless the chunks are squeezed
    outputs: int
    inputs: int


class MatrixPacker:
    def __init__(self, squeezes: bool = TARGET.squeezes) -> None:
        self._slabs, self._squeezes = Slabs(), squeezes

    def pack(self, weight: Tensor) -> Packed:
        chunks, none = _chunks(weight), torch.empty(0, dtype=torch.int32)
        if self._squeezes and weight.dtype == torch.bfloat16:
            planes = torch.empty(3, len(chunks), PLANE_WORDS, dtype=torch.int32)
            patches = torch.empty(int(MOST_PATCHES * weight.numel()), 2, dtype=torch.int32)
            starts = torch.empty(len(chunks) + 1, dtype=torch.int32)
            _run(squeeze_chunks, chunks.view(torch.int32), len(chunks), planes, patches, len(patches), starts)
            if (count := int(starts[-1])) <= len(patches):
                del chunks  # or the head would be held three times over
                return Packed(self._keep(planes).view(weight.dtype), self._keep(patches[:count]), starts, *weight.shape)
        return Packed(self._keep(chunks), none, none, *weight.shape)

    def _keep(self, tensor: Tensor) -> Tensor:
        kept = self._slabs.take([tensor.numel()], tensor.dtype)
        np.copyto(kept.view(torch.uint8).numpy(), tensor.flatten().view(torch.uint8).numpy())
        return kept


def _chunks(weight: Tensor) -> Tensor:
    """[chunks, CHUNK]. Through numpy, because torch's threads would go on spinning beside the kernels' own."""
    (outputs, inputs), integers = weight.shape, {2: torch.int16, 4: torch.int32}[weight.dtype.itemsize]
    units = weight.detach().contiguous().view(integers).numpy()
    if outputs % COLUMNS or inputs % DEPTH:
        one = torch.ones(1, dtype=weight.dtype).view(integers).item()  # reaches no result, and needs no patch
        units = np.pad(units, [(0, -outputs % COLUMNS), (0, -inputs % DEPTH)], constant_values=one)
    if weight.dtype == torch.bfloat16:
        units = units.view(np.int32)
    ordered = np.ascontiguousarray(units.reshape(-1, COLUMNS, units.shape[1]).transpose(0, 2, 1))
    return torch.from_numpy(ordered).view(-1).view(weight.dtype).view(-1, CHUNK)


def _run(function: Callable[..., None], *arguments: Tensor | int) -> None:
    address = compiled(function, tuple(map(kind_of, arguments))).address
    CFUNCTYPE(None, *[c_int64] * len(arguments))(address)(*map(word_of, arguments))


def squeeze_chunks(words: Pointer, chunks: int, planes: Pointer, patches: Pointer, room: int, starts: Pointer) -> None:
    """If the patches do not fit in `room`, the last start says so."""
    count = starts[0] = 0
    for chunk in range(chunks):
        for at in range(0, WORDS, GROUP):
            twelve_bits.squeeze(words + at, planes, chunks * PLANE_WORDS)
            planes += LANES
        for at in range(0, WORDS, LANES):
            flags = twelve_bits.unusual(words + at)
            while flags:
                if count == room:
                    starts[chunks] = room + 1
                    return
                found = at + trailing_zeros(flags)
                patches[2 * count], patches[2 * count + 1] = found, words[found]
                count, flags = count + 1, flags & flags - 1
        starts[chunk + 1] = count
        words += WORDS
