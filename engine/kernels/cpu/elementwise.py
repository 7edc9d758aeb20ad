"""The kernels that treat each line on its own."""

import math

from torch import Tensor

from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.elementary import exp
from engine.kernels.cpu.pointers import Pointer, load, store
from engine.kernels.cpu.tape import Calls, by_line, optional
from engine.kernels.cpu.vectors import LANES, floats, fma, reinterpret, total


@inline
def copy(source: Pointer, out: Pointer, size: int) -> None:
    for at in range(0, size, LANES):
        store(out + at, size - at, load(source + at, size - at))


@inline
def copy_scaled(source: Pointer, factor: float, out: Pointer, size: int) -> None:
    for at in range(0, size, LANES):
        store(out + at, size - at, load(source + at, size - at) * factor)


@inline
def accumulate(update: Pointer, x: Pointer, size: int) -> None:
    for at in range(0, size, LANES):
        store(x + at, size - at, load(x + at, size - at) + load(update + at, size - at))


@inline
def rms_normalise(x: Pointer, weight: Pointer, eps_bits: int, out: Pointer, size: int) -> None:
    squares = floats(0)
    for at in range(0, size, LANES):
        values = load(x + at, size - at)
        squares = fma(values, values, squares)
    scale = 1 / math.sqrt(total(squares) / size + reinterpret(eps_bits))
    for at in range(0, size, LANES):
        store(out + at, size - at, load(x + at, size - at) * scale * load(weight + at, size - at))


def gather(source: Tensor, indices: Tensor, out: Tensor, live: Tensor, first: int = 0) -> Calls:
    yield by_line(_gather, (source, indices, first, len(source), out), out, live)


def _gather(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    source: Pointer,
    indices: Pointer,
    lowest: int,
    count: int,
    out: Pointer,
    width: int,
) -> None:
    for line in range(first, last):
        index = indices[line] - lowest
        if 0 <= index < count:
            copy(source + index * width, out + line * width, width)


def rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor, live: Tensor) -> Calls:
    yield by_line(_rms_norm, (x, optional(update, x), weight, float(eps), out), out, live)


def _rms_norm(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    x: Pointer,
    update: Pointer,
    weight: Pointer,
    eps_bits: int,
    out: Pointer,
    width: int,
) -> None:
    for start in range(first * width, last * width, width):
        if update:
            accumulate(update + start, x + start, width)
        rms_normalise(x + start, weight, eps_bits, out + start, width)


def silu_mul(gate_up: Tensor, out: Tensor, live: Tensor) -> Calls:
    yield by_line(_silu_mul, (gate_up, out), out, live)


def _silu_mul(first: int, last: int, part: int, scratch: Pointer, gate_up: Pointer, out: Pointer, width: int) -> None:
    for line in range(first, last):
        gates = gate_up + 2 * line * width
        for at in range(0, width, LANES):
            gate, up = load(gates + at, width - at), load(gates + width + at, width - at)
            store(out + line * width + at, width - at, gate / (1 + exp(0 - gate)) * up)
