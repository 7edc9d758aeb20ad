"""Matrix products. cuBLAS takes all but those of a few lines, which are bound by reading the weights.

For those, a kernel of our own starts while the small kernels before it still run, and has its first weights in the
L2 cache by the time that its input is ready. So memory is kept busy between two products.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.triton.card import Card
from engine.kernels.triton.overlap import early, is_last, let_next_start, prefetch, wait

FEW_LINES = 16


class Tiling(NamedTuple):
    columns: int  # outputs of a program
    depth: int  # inputs in a block
    splits: int  # programs that share one tile's inputs
    stages: int
    ahead: int = 64  # KiB that a program fetches before its input is ready
    warps: int = 4


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gelu: bool, card: Card) -> None:
    """The weight is [inputs, outputs], with each output's inputs side by side in memory."""
    if tiling := _tiling(len(x), len(weight), out.shape[1], x.dtype, card):
        _few_lines(x, weight, bias, out, gelu, tiling, card)
    elif gelu and bias is not None and x.dtype != torch.float32:
        torch._addmm_activation(bias, x, weight, use_gelu=True, out=out)
    else:
        torch.mm(x, weight, out=out) if bias is None else torch.addmm(bias, x, weight, out=out)
        if gelu:
            torch.ops.aten.gelu_(out, approximate="tanh")


def _tiling(lines: int, inputs: int, outputs: int, dtype: torch.dtype, card: Card) -> Tiling | None:
    if not card.hopper or lines > FEW_LINES or dtype == torch.float32 or inputs % 64:
        return None
    return Tiling(32, 64, 1, 4)


def _few_lines(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gelu: bool, tiling: Tiling, card: Card
) -> None:
    (inputs, outputs), (columns, depth, splits, stages, ahead, warps) = weight.shape, tiling
    tiles, lines = triton.cdiv(outputs, columns), max(16, triton.next_power_of_2(len(x)))
    partials = arrivals = None
    if splits > 1:
        partials, arrivals = x.new_empty((tiles, splits, lines, columns), dtype=torch.float32), card.arrivals(x, tiles)
    _product[(splits, tiles)](
        x, weight, bias, out, partials, arrivals, len(x), min(ahead * 512 // columns, inputs // splits),
        inputs, outputs, lines, columns, depth, splits, gelu, num_warps=warps, num_stages=stages,
    )  # fmt: skip


@early
@triton.jit(do_not_specialize=["bucket_lines", "ahead"])
def _product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, partials: tl.tensor, arrivals: tl.tensor,
    bucket_lines: tl.tensor, ahead: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, LINES: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    SHARE: tl.constexpr = INPUTS // SPLITS
    split, tile = tl.program_id(0), tl.program_id(1)
    x += split * SHARE
    weight += split * SHARE
    if ahead > 0:
        PARTS: tl.constexpr = 128 // COLUMNS  # one for each thread
        part = tl.arange(0, 128)
        fetched = tl.minimum(tile * COLUMNS + part // PARTS, OUTPUTS - 1).to(tl.int64)
        prefetch(weight + fetched * INPUTS + part % PARTS * (ahead // PARTS), 2 * ahead // PARTS)
    columns, lines, block = tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, LINES), tl.arange(0, DEPTH)
    weights = weight + tl.minimum(columns, OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS + block[None, :]
    values, real = x + lines[None, :] * INPUTS + block[:, None], (lines < bucket_lines)[None, :]
    wait()
    let_next_start()  # only now, or every product of the step would fetch at once

    total = tl.zeros((COLUMNS, LINES), tl.float32)
    for first in range(0, SHARE, DEPTH):
        loaded = tl.load(weights + first, eviction_policy="evict_first")
        total = tl.dot(loaded, tl.load(values + first, real, 0.0), total)

    if SPLITS > 1:
        partials += tile * (SPLITS * LINES * COLUMNS) + lines[None, :] * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        tl.store(partials + split * (LINES * COLUMNS), total, real)
        if not is_last(arrivals + tile, SPLITS):
            return
        total = tl.zeros((COLUMNS, LINES), tl.float32)
        for each in tl.static_range(SPLITS):  # in one order, whichever came last
            total += tl.load(partials + each * (LINES * COLUMNS), real, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)[:, None]
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        total *= tl.sigmoid(1.5957691216057308 * total * (1 + 0.044715 * total * total))
    tl.store(out + lines[None, :] * OUTPUTS + columns[:, None], total, real & (columns < OUTPUTS)[:, None])
