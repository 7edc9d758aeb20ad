"""Activations in 8 bits, for products that take a matrix's codes as they are.

The kernel that computes a line rounds it, into the line's own buffer: first all codes, in the order of the bytes of
`Tiles`, and then float32 scales, [1 or chunks, `scale_stride`].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import InputForm, Lines, Rounded
from engine.kernels.triton.fp8 import LARGEST, to_fp8
from engine.kernels.triton.overlap import early, follow
from engine.kernels.triton.unpacking import CHUNK, WIDTH

MOST_UNROUNDED = 32  # lines. So few take the time of reading the weights, and rounding them would gain nothing.


def stored(lines: Lines) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
    """The values, their scales if they are rounded, and the constants of `store_line`."""
    if not isinstance(lines, Rounded) or len(lines) <= MOST_UNROUNDED:
        return lines.buffer if isinstance(lines, Rounded) else lines, None, {"BY_CHUNK": False}
    (kind, by_chunk), size = lines.form, lines.buffer.numel()
    memory = lines.buffer.view(-1).view(torch.int8 if kind == "int8" else torch.uint8)
    return memory[:size].view(lines.buffer.shape), memory[size:].view(torch.float32), {"BY_CHUNK": by_chunk}


def line_warps(padded: int) -> int:
    """For a program that holds so many values of a line."""
    return min(max(padded // 512, 1), 16)


def round_lines(x: Tensor, form: InputForm, live: Tensor) -> Rounded:
    """For lines that come from neither a norm nor an activation, as attention's do."""
    out = Rounded(x.new_empty(x.shape), form)
    (codes, scales, constants), padded = stored(out), triton.next_power_of_2(x.shape[1])
    _round_lines[(len(x),)](x, codes, scales, live, x.shape[1], padded, **constants, num_warps=line_warps(padded))
    return out


@triton.jit
def scale_stride(lines: tl.tensor) -> tl.tensor:
    """Whole blocks of lines, so that a product reads a chunk's scales in wide loads with no mask."""
    return tl.cdiv(lines, 128) * 128


@triton.jit
def store_line(
    out: tl.tensor, scales: tl.tensor, values: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, BY_CHUNK: tl.constexpr
) -> None:
    """Float32 values from column `first` on, with zeros past SIZE. The grid's first axis is the lines."""
    COUNT: tl.constexpr = values.shape[0]
    line, columns = tl.program_id(0).to(tl.int64), first + tl.arange(0, COUNT)
    if scales is not None:
        TOGETHER: tl.constexpr = CHUNK if BY_CHUNK else COUNT
        runs, each = tl.reshape(values, (COUNT // TOGETHER, TOGETHER)), tl.arange(0, COUNT // TOGETHER)
        scale = tl.maximum(tl.max(tl.abs(runs), 1), 1e-20) / (127.0 if out.dtype.element_ty == tl.int8 else LARGEST)
        each += first // TOGETHER
        tl.store(scales + each * scale_stride(tl.num_programs(0)) + line, scale, each * TOGETHER < SIZE)
        runs *= (1 / scale)[:, None]
        if out.dtype.element_ty == tl.int8:  # beside 1.5 * 2^23, a float32's last byte is the nearest integer
            codes = (runs + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        else:
            codes = to_fp8(runs)
        values = tl.reshape(tl.permute(tl.reshape(codes, (COUNT // (2 * WIDTH), 2, WIDTH)), (0, 2, 1)), (COUNT,))
    tl.store(out + line * SIZE + columns, values, columns < SIZE)


@early
@triton.jit
def _round_lines(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, live: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, BY_CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    line, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    if line >= tl.load(live):
        return
    store_line(out, scales, tl.load(x + line * SIZE + columns, columns < SIZE, 0.0).to(tl.float32), 0, SIZE, BY_CHUNK)
