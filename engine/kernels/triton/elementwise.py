"""The operations that treat each line of a tensor on its own."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Lines
from engine.kernels.triton.overlap import early, follow
from engine.kernels.triton.rounding import line_warps, store_line, stored

BLOCK = tl.constexpr(1024)


def gather(source: Tensor, indices: Tensor, out: Tensor, live: Tensor, first: int = 0) -> None:
    lines, width = out.shape
    _gather[(lines, triton.cdiv(width, BLOCK.value))](source, indices, out, live, first, len(source), width)


def scatter(source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
    lines, width = source.shape
    _scatter[(lines, triton.cdiv(width, BLOCK.value))](source, indices, out, live, width)


def average(source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
    (lines, width), most = out.shape, indices.shape[1]
    _average[(lines, triton.cdiv(width, BLOCK.value))](
        source, indices, out, live, width, most, triton.next_power_of_2(most)
    )


def normalise(pixels: Tensor, out: Tensor, live: Tensor) -> None:
    lines, width = min(len(pixels), len(out)), out.shape[1]
    _normalise[(lines, triton.cdiv(width, BLOCK.value))](pixels, out, live, pixels.shape[1], width)


def silu_mul(gate_up: Tensor, out: Lines, live: Tensor) -> None:
    out, scales, form = stored(out)
    lines, width = out.shape
    whole = scales is not None and not form["BY_CHUNK"]  # one scale for a line takes one program for it
    block = triton.next_power_of_2(width) if whole else BLOCK.value
    warps = max(line_warps(block), 4)
    _silu_mul[(lines, triton.cdiv(width, block))](gate_up, out, scales, live, width, block, **form, num_warps=warps)


@triton.jit(do_not_specialize=["first", "source_lines"])
def _gather(
    source: tl.tensor, indices: tl.tensor, out: tl.tensor, live: tl.tensor, first: tl.tensor, source_lines: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    index = tl.load(indices + line).to(tl.int64) - first
    if (index < 0) | (index >= source_lines):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    tl.store(out + line * WIDTH + columns, tl.load(source + index * WIDTH + columns, real), real)


@triton.jit
def _scatter(source: tl.tensor, indices: tl.tensor, out: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    values = tl.load(source + line * WIDTH + columns, real)
    tl.store(out + tl.load(indices + line).to(tl.int64) * WIDTH + columns, values, real)


@triton.jit
def _average(
    source: tl.tensor, indices: tl.tensor, out: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, MOST: tl.constexpr, PADDED_MOST: tl.constexpr,
) -> None:  # fmt: skip
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    listed, every = indices + line * MOST, tl.arange(0, PADDED_MOST)
    count = tl.sum((tl.load(listed + every, every < MOST, -1) >= 0).to(tl.int32))
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for each in range(count):
        total += tl.load(source + tl.load(listed + each).to(tl.int64) * WIDTH + columns, real, 0.0).to(tl.float32)
    tl.store(out + line * WIDTH + columns, total / count, real)


@triton.jit
def _normalise(pixels: tl.tensor, out: tl.tensor, live: tl.tensor, BYTES: tl.constexpr, WIDTH: tl.constexpr) -> None:
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(pixels + line * BYTES + columns, columns < BYTES, 0).to(tl.float32)
    tl.store(out + line * WIDTH + columns, tl.where(columns < BYTES, (values - 127.5) / 127.5, 0.0), columns < WIDTH)


@early
@triton.jit
def _silu_mul(
    gate_up: tl.tensor, out: tl.tensor, scales: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BY_CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    first = tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    real = columns < WIDTH
    gates = gate_up + line * 2 * WIDTH + columns
    gate, up = tl.load(gates, real, 0.0).to(tl.float32), tl.load(gates + WIDTH, real, 0.0).to(tl.float32)
    store_line(out, scales, gate * tl.sigmoid(gate) * up, first, WIDTH, BY_CHUNK)
