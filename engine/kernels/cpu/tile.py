"""The one matrix product behind both `linear` and attention: a few rows times two panels of 16 columns.

A panel is part of a matrix of [depth, width], stored as `place` says. Each result is one chain of multiply-adds
in order of depth, so it does not depend on the tile's shape, the batch or the threads.
"""

from collections import namedtuple
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.formats import FLOAT_LANES, widen
from engine.kernels.cpu.pointers import CACHE_LINE, LONG, Pointer, PointerType, as_vector, emit_prefetch
from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.vectors import INT, LANES, multiply_add, splat, words

COLUMNS = 2 * LANES
TILE_ROWS = TARGET.tile_rows

_Operands = namedtuple("_Operands", "x x_strides panels width depth out out_stride fresh ahead covered pace")


@intrinsic
def _interleaved(typing: Any, matrix: Any) -> Any:
    return types.int64(matrix), lambda *_: LONG(int(matrix.stored == "bfloat16"))


@inline
def place(matrix: Pointer, width: int, depth: int, column: int) -> int:
    """Row-major, except that bfloat16 keeps two depths in a word: a shift then widens one, and a mask the other."""
    odd = depth & _interleaved(matrix)
    return (depth - odd) * width + (column << _interleaved(matrix)) + odd


@inline
def multiply(
    rows: int,
    x: Pointer,
    x_strides: tuple[int, int],
    panels: tuple[Pointer, Pointer],
    width: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    fresh: bool,
    ahead: tuple[Pointer, Pointer] | None,
) -> None:
    """out[:rows, :32] += x[:rows, :depth] @ panels, from zero if `fresh`.

    Meanwhile as many elements as a panel has are prefetched from each place ahead, if any, at an even pace.
    """
    tiles, covered = (rows + TILE_ROWS - 1) // TILE_ROWS, 0
    pace = (CACHE_LINE + tiles - 1) // tiles if tiles > 1 else CACHE_LINE  # bytes between prefetches
    while rows:
        taken = rows // tiles if tiles > 1 else rows  # even shares, since a tile of few rows is slow
        _tile(taken, (x, x_strides, panels, width, depth, out, out_stride, fresh, ahead, covered, pace))
        covered += depth * pace // (CACHE_LINE // LANES)
        x += taken * x_strides[0]
        out += taken * out_stride
        rows -= taken
        tiles -= 1


@intrinsic
def _tile(typing: Any, rows: Any, operands: Any) -> Any:
    kinds = _Operands(*operands)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = _Operands(*cgutils.unpack_tuple(builder, values[1]))
        ahead = [] if kinds.ahead == types.none else cgutils.unpack_tuple(builder, given.ahead)
        given = given._replace(
            x_strides=cgutils.unpack_tuple(builder, given.x_strides),
            panels=cgutils.unpack_tuple(builder, given.panels),
            ahead=[builder.gep(each, [given.covered]) for each in ahead],
        )
        done = builder.append_basic_block()
        switch = builder.switch(values[0], done)
        for count in range(1, TILE_ROWS + 1):
            switch.add_case(LONG(count), case := builder.append_basic_block())
            builder.position_at_end(case)
            for sides in [[0, 1]] if 2 * (count + 1) <= TARGET.sums else [[0], [1]]:
                _emit_pass(builder, kinds.panels[0], given, count, sides)
            builder.branch(done)
        builder.position_at_end(done)

    return types.none(types.int64, operands), emit


def _emit_pass(builder: Any, kind: PointerType, given: _Operands, rows: int, sides: list[int]) -> None:
    """One run through the depth, with a sum in registers for each row and side."""

    def line(base: Any, stride: Any, row: int) -> Any:
        return builder.gep(base, [builder.mul(stride, LONG(row))])

    outs = {
        (row, side): as_vector(builder, builder.gep(line(given.out, given.out_stride, row), [LONG(side * LANES)]))
        for row in range(rows)
        for side in sides
    }
    sums = {key: cgutils.alloca_once_value(builder, FLOAT_LANES(None)) for key in outs}
    with builder.if_then(builder.not_(given.fresh)):
        for key, out in outs.items():
            builder.store(builder.load(out, align=4), sums[key])

    def step(even: Any, odd: int) -> None:
        panels = {side: _read(builder, kind, given.panels[side], given.width, even, odd) for side in sides}
        column = builder.gep(given.x, [builder.mul(builder.add(even, LONG(odd)), given.x_strides[1])])
        for row in range(rows):
            factor = splat(builder, builder.load(line(column, given.x_strides[0], row)))
            for side, panel in panels.items():
                result = multiply_add(builder, factor, panel, builder.load(sums[row, side]))
                builder.store(_pinned(builder, result), sums[row, side])

    # A pass over one side covers half of what lies ahead, but on both sides, to keep two streams going.
    pace = given.pace if len(sides) == 2 else builder.lshr(builder.add(given.pace, LONG(1)), LONG(1))
    lines = 2 * LANES * kind.itemsize // CACHE_LINE  # of one panel in each turn of the loop
    covered = builder.mul(builder.mul(builder.lshr(given.depth, LONG(1)), pace), LONG(sides[0] * lines))
    offset = cgutils.alloca_once_value(builder, covered)
    paired = builder.and_(given.depth, LONG(-2))
    with cgutils.for_range_slice(builder, LONG(0), paired, LONG(2)) as (even, _):
        for _ in range(lines):
            for ahead in given.ahead:
                emit_prefetch(builder, cgutils.pointer_add(builder, ahead, builder.load(offset)))
            builder.store(builder.add(builder.load(offset), pace), offset)
        step(even, 0)
        step(even, 1)
    with builder.if_then(builder.icmp_signed("<", paired, given.depth)):
        step(paired, 0)
    for key, out in outs.items():
        builder.store(builder.load(sums[key]), out, align=4)


def _read(builder: Any, kind: PointerType, panel: Any, width: Any, even: Any, odd: int) -> Any:
    if kind.stored != "bfloat16":
        stored = as_vector(builder, builder.gep(panel, [builder.mul(builder.add(even, LONG(odd)), width)]))
        return widen(builder, kind.stored, builder.load(stored, align=1))
    pairs = builder.load(as_vector(builder, builder.gep(panel, [builder.mul(even, width)]), INT), align=1)
    return builder.bitcast(builder.and_(pairs, words(-1 << 16)) if odd else builder.shl(pairs, words(16)), FLOAT_LANES)


def _pinned(builder: Any, vector: Any) -> Any:
    """The same vector, through assembly that is empty but that no later read may overtake.

    Left to itself, LLVM reads the operands of later rows early, and pushes sums out of the registers to hold them.
    """
    if not TARGET.x86:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        return vector

    def pick(first: Any, second: Any, start: int, count: int) -> Any:
        return builder.shuffle_vector(first, second, ir.VectorType(INT, count)(list(range(start, start + count))))

    size, constraints = TARGET.register_lanes, "=v,0,~{memory}"
    pieces = [pick(vector, vector, start, size) for start in range(0, LANES, size)]
    pieces = [builder.asm(ir.FunctionType(each.type, [each.type]), "", constraints, [each], True) for each in pieces]
    while len(pieces) > 1:
        size *= 2
        pieces = [pick(first, second, 0, size) for first, second in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]
