"""The product of a step's tokens with packed weights. A task is some rows times one block."""

import torch
from torch import Tensor

from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.expansion import expand_chunk
from engine.kernels.cpu.matrices import CHUNK, COLUMNS, DEPTH, PANELS, PLANE_WORDS, Packed
from engine.kernels.cpu.pointers import Pointer, as_words, item_bytes, load, pointer_like, prefetch, store
from engine.kernels.cpu.tape import Calls, KernelCall, by_line, optional
from engine.kernels.cpu.tile import interleaved, multiply, place
from engine.kernels.cpu.vectors import LANES
from engine.kernels.cpu.vision import gelu_in_place

TASK_ROWS = 96  # their inputs stay in the second-level cache while the weights pass
FEW_ROWS = 16  # more than these repay widening a chunk once, rather than in each tile
SCRATCH = CHUNK + TASK_ROWS * COLUMNS


def linear(x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, live: Tensor, gelu: bool = False) -> Calls:
    if (x.dtype, x.shape[1], out.shape[1]) != (torch.float32, weight.inputs, weight.outputs):
        raise ValueError(f"linear takes float32 lines of {weight.inputs} and gives lines of {weight.outputs}")
    if weight.rounded:
        width = weight.inputs + weight.inputs % 2
        wide, x = x, weight.rounded.take(2 * len(out) * width).view(torch.bfloat16).view(-1, width)
        yield by_line(_round, (wide, weight.inputs, x), x, live)
    matrix = weight.stored, weight.patches, weight.patch_starts
    arguments = x, *matrix, optional(bias, weight.stored), out[0], out.stride(0), x.shape[1], weight.outputs
    blocks = -(-weight.outputs // COLUMNS)
    yield KernelCall(_linear, arguments, live, len(out), TASK_ROWS, blocks, SCRATCH)
    if gelu:
        yield gelu_in_place(out, live)


def _round(first: int, last: int, part: int, scratch: Pointer, x: Pointer, size: int, out: Pointer, width: int) -> None:
    """A zero completes an odd line's last pair."""
    for line in range(first, last):
        for at in range(0, width, LANES):
            store(out + (line * width + at), width - at, load(x + (line * size + at), size - at))


def _linear(
    first: int,
    last: int,
    block: int,
    scratch: Pointer,
    x: Pointer,
    stored: Pointer,
    patches: Pointer,
    patch_starts: Pointer,
    bias: Pointer,
    out: Pointer,
    stride: int,
    inputs: int,
    outputs: int,
) -> None:
    wide, sums = pointer_like(x, scratch), scratch + CHUNK
    rows, columns, deep = last - first, min(COLUMNS, outputs - block * COLUMNS), (inputs + DEPTH - 1) // DEPTH
    squeezed = interleaved(stored) and bool(patch_starts)  # the first is known when compiling
    apart = (outputs + COLUMNS - 1) // COLUMNS * deep * PLANE_WORDS
    x, out = x + first * inputs, out + (first * stride + block * COLUMNS)
    for index in range(deep):
        for row in range(index, rows, deep):
            prefetch(out + row * stride, COLUMNS)
        # A thread takes blocks in turn, so what follows in memory is what it reads next.
        chunk, lines, depth = block * deep + index, x + index * DEPTH, min(DEPTH, inputs - index * DEPTH)
        if squeezed and rows > FEW_ROWS and not interleaved(x):
            ahead, reach = expand_chunk(as_words(stored), apart, patches, patch_starts, chunk, wide, rows)
            multiply(rows, lines, (inputs, 1), _panels(wide), COLUMNS, depth, sums, COLUMNS, index == 0, ahead, reach)
            continue
        if squeezed:
            weights = pointer_like(stored, scratch)
            ahead, reach = expand_chunk(as_words(stored), apart, patches, patch_starts, chunk, weights, rows)
        else:
            weights, reach = stored + chunk * CHUNK, CHUNK * item_bytes(stored)
            later = as_words(weights + CHUNK)
            ahead = later, later + 2 * LANES, later + 4 * LANES  # six lines in a row, so it stays one stream
        multiply(rows, lines, (inputs, 1), _panels(weights), COLUMNS, depth, sums, COLUMNS, index == 0, ahead, reach)
    for row in range(rows):
        for at in range(0, columns, LANES):
            result = load(sums + (row * COLUMNS + at), LANES)
            if bias:
                result += load(bias + (block * COLUMNS + at), columns - at)
            store(out + (row * stride + at), columns - at, result)


@inline
def _panels(chunk: Pointer) -> tuple[Pointer, ...]:
    side = place(chunk, COLUMNS, 0, LANES)
    return (chunk, chunk + side, chunk + 2 * side)[:PANELS]
