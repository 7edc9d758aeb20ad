"""Norms, each with the residual sum that comes before it. One program holds a whole line."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.interface import Lines
from engine.kernels.triton.overlap import early, follow
from engine.kernels.triton.rounding import line_warps, store_line, stored


def rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Lines, live: Tensor) -> None:
    (lines, width), (*outs, form) = x.shape, stored(out)
    padded = triton.next_power_of_2(width)
    _rms_norm[(lines,)](x, update, weight, eps, *outs, live, width, padded, **form, num_warps=line_warps(padded))


def layer_norm(
    x: Tensor, updates: tuple[Tensor, ...], weight: Tensor, bias: Tensor, eps: float, out: Lines, live: Tensor
) -> None:
    (lines, width), (*outs, form) = x.shape, stored(out)
    padded, (update, other, *_) = triton.next_power_of_2(width), (*updates, None, None)
    _layer_norm[(lines,)](
        x, update, other, weight, bias, eps, *outs, live, width, padded, **form, num_warps=line_warps(padded)
    )


@triton.jit
def _updated(x: tl.tensor, update: tl.tensor, other: tl.tensor, at: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Add the updates to x. Returns the sum as it is stored, which is what the next layer will see."""
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + at, real, 0.0).to(tl.float32)
        if other is not None:
            values += tl.load(other + at, real, 0.0).to(tl.float32)
        total = values.to(x.dtype.element_ty)
        tl.debug_barrier()  # several threads may read a value that one of them overwrites
        tl.store(x + at, total, real)
        values = total.to(tl.float32)
    return values


@early
@triton.jit
def _rms_norm(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, eps: tl.tensor, out: tl.tensor, scales: tl.tensor,
    live: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, BY_CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    columns = tl.arange(0, PADDED)
    at, real = line * WIDTH + columns, columns < WIDTH
    gains = tl.load(weight + columns, real, 0.0).to(tl.float32)
    values = _updated(x, update, None, at, real)
    store_line(out, scales, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, 0, WIDTH, BY_CHUNK)


@early
@triton.jit
def _layer_norm(
    x: tl.tensor, update: tl.tensor, other: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor,
    out: tl.tensor, scales: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, BY_CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    columns = tl.arange(0, PADDED)
    at, real = line * WIDTH + columns, columns < WIDTH
    gains, shifts = tl.load(weight + columns, real, 0.0), tl.load(bias + columns, real, 0.0)
    values = _updated(x, update, other, at, real)
    centred = tl.where(real, values - tl.sum(values) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    store_line(out, scales, normed * gains.to(tl.float32) + shifts.to(tl.float32), 0, WIDTH, BY_CHUNK)
