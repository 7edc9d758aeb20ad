"""The operations that treat each line of a tensor on its own."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(1024)


def gather(source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
    lines, width = out.shape
    _gather[(lines, triton.cdiv(width, BLOCK.value))](source, indices, out, live, width)


def rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor, live: Tensor) -> None:
    lines, width = x.shape
    padded = triton.next_power_of_2(width)
    _rms_norm[(lines,)](x, update, weight, eps, out, live, width, padded, num_warps=min(max(padded // 512, 1), 16))


def silu_mul(gate_up: Tensor, out: Tensor, live: Tensor) -> None:
    lines, width = out.shape
    _silu_mul[(lines, triton.cdiv(width, BLOCK.value))](gate_up, out, live, width)


@triton.jit
def _gather(source: tl.tensor, indices: tl.tensor, out: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    values = tl.load(source + tl.load(indices + line).to(tl.int64) * WIDTH + columns, real)
    tl.store(out + line * WIDTH + columns, values, real)


@triton.jit
def _rms_norm(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, eps: tl.tensor, out: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    columns = tl.arange(0, PADDED)
    real = columns < WIDTH
    at = line * WIDTH + columns
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, real, 0.0).to(tl.float32)
    if update is not None:
        # The norm is of the sum as it is stored, which is what the next layer will see.
        total = (values + tl.load(update + at, real, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.debug_barrier()  # several threads may read a value that one of them overwrites
        tl.store(x + at, total, real)
        values = total.to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, real)


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    gates = gate_up + line * 2 * WIDTH + columns
    gate, up = tl.load(gates, real, 0.0).to(tl.float32), tl.load(gates + WIDTH, real, 0.0).to(tl.float32)
    tl.store(out + line * WIDTH + columns, gate * tl.sigmoid(gate) * up, real)
