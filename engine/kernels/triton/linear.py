"""What reads a packed weight. One of 16 or 32 bits is [inputs, outputs] and goes to cuBLAS; any other is `Tiles`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Lines, Matrix, Rounded
from engine.kernels.triton.elementwise import BLOCK, gather
from engine.kernels.triton.gpu import Gpu
from engine.kernels.triton.overlap import early, follow
from engine.kernels.triton.products import multiply
from engine.kernels.triton.rounding import MOST_UNROUNDED, round_lines, stored
from engine.kernels.triton.tiles import MOST_OUTPUTS, Tiles
from engine.kernels.triton.unpacking import CHUNK, WIDTH, chunk_of

# Above so many lines, writing a matrix out in 16 bits for cuBLAS should cost less than unpacking it for every block.
MOST_UNPACKING, MOST_UNPACKING_ON_BLACKWELL = 512, 128
MOST_EXPANDED = 1 << 26  # weights at once
_EXPANDED_LINES = tl.constexpr(32)


def linear(
    x: Lines, weight: Matrix, bias: Tensor | None, out: Tensor, live: Tensor, gelu: bool = False, *, gpu: Gpu
) -> None:
    if not isinstance(weight, Tiles):
        return _dense(x, weight, bias, out, gelu)
    if weight.input_form and not isinstance(x, Rounded) and len(x) > MOST_UNROUNDED:
        x = round_lines(x, weight.input_form, live)
    x, scales, _ = stored(x)
    if weight.columns is not None:
        unordered, x = x, x.new_empty(x.shape)
        _reorder[(len(x), triton.cdiv(weight.inputs, BLOCK.value))](unordered, weight.columns, x, live, weight.inputs)
    if scales is not None or len(x) <= (MOST_UNPACKING if gpu.capability < (10, 0) else MOST_UNPACKING_ON_BLACKWELL):
        return multiply(x, scales, weight, bias, out, live, gelu, gpu)
    slabs = triton.cdiv(weight.outputs * weight.inputs, MOST_EXPANDED)
    step = triton.cdiv(weight.outputs, slabs * MOST_OUTPUTS) * MOST_OUTPUTS
    scratch = x.new_empty((min(step, weight.outputs), weight.inputs))
    for first in range(0, weight.outputs, step):
        slab, outputs = scratch[: weight.outputs - first], slice(first, first + step)
        _expanded(weight, None, None, None, first, slab)
        _dense(x, slab.T, None if bias is None else bias[outputs], out[:, outputs], gelu)


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gelu: bool) -> None:
    # The fused GELU has the tanh form only on a card, and only for whole lines.
    if gelu and bias is not None and x.dtype != torch.float32 and out.is_contiguous():
        torch._addmm_activation(bias, x, weight, use_gelu=True, out=out)
        return
    if bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(bias, x, weight, out=out)
    if gelu:
        torch.ops.aten.gelu_(out, approximate="tanh")


def embed(weight: Matrix, ids: Tensor, out: Tensor, live: Tensor) -> None:
    if isinstance(weight, Tiles):
        _expanded(weight, weight.columns, ids, live, 0, out)
    else:
        gather(weight.T, ids, out, live)


def _expanded(
    weight: Tiles, columns: Tensor | None, ids: Tensor | None, live: Tensor | None, first: int, out: Tensor
) -> None:
    grid = triton.cdiv(len(out), _EXPANDED_LINES.value), triton.cdiv(weight.inputs, CHUNK.value)
    end = weight.outputs if ids is not None else first + len(out)
    _expand[grid](*weight.arguments, columns, ids, live, out, first, end, weight.inputs, **weight.constants)


@triton.jit(do_not_specialize=["first", "end"])
def _expand(
    low: tl.tensor, high: tl.tensor, factors: tl.tensor, line_scales: tl.tensor, padded: tl.tensor,
    columns: tl.tensor, ids: tl.tensor, live: tl.tensor, out: tl.tensor, first: tl.tensor, end: tl.tensor,
    inputs: tl.tensor, BITS: tl.constexpr, LEVELS: tl.constexpr, GROUP: tl.constexpr, OFFSETS: tl.constexpr,
) -> None:  # fmt: skip
    """The lines that `ids` lists, or else those from `first` on. Only those before `end` are there."""
    targets, chunk = tl.program_id(0) * _EXPANDED_LINES + tl.arange(0, _EXPANDED_LINES), tl.program_id(1)
    lines = first + targets if ids is None else tl.load(ids + targets, targets < tl.load(live), -1)
    found = (lines >= 0) & (lines < end)
    lines = tl.where(found, lines, 0)
    parts = chunk_of(
        low, high, factors, padded, lines[:, None], chunk, BITS, LEVELS, GROUP, OFFSETS, out.dtype.element_ty
    )
    scale = tl.load(line_scales + lines)[:, None]
    for part in tl.static_range(CHUNK // WIDTH):
        each = chunk * CHUNK + part * WIDTH + tl.arange(0, WIDTH)[None, :]
        real = each < inputs
        if columns is not None:
            each = tl.load(columns + each, real, 0)
        at = targets[:, None].to(tl.int64) * inputs + each
        tl.store(out + at, parts[part].to(tl.float32) * scale, found[:, None] & real)


@early
@triton.jit
def _reorder(x: tl.tensor, columns: tl.tensor, out: tl.tensor, live: tl.tensor, inputs: tl.tensor) -> None:
    follow()
    line, each = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if line >= tl.load(live):
        return
    real = each < inputs
    tl.store(out + line * inputs + each, tl.load(x + line * inputs + tl.load(columns + each, real, 0), real), real)
