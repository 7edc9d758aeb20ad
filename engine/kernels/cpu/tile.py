"""The one matrix product behind both `linear` and attention: a few rows times a few panels of 16 columns.

A panel is part of a matrix of [depth, width], stored as `place` says. Each result is one chain of multiply-adds
in order of depth, so it does not depend on the tile's shape, the batch or the threads. The rows are float32, or
bfloat16 like the panels: then each link of the chain is a `pair_dot`, and the depth must be even.
"""

from collections import namedtuple
from typing import Any

from llvmlite import ir
from numba import types, uint32
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.formats import FLOAT8, FLOAT8_SHRINK, FLOAT_LANES, shrunk_float8, widen
from engine.kernels.cpu.pair_dot import half_of, joined, pair_dot, registers
from engine.kernels.cpu.pointers import CACHE_LINE, LONG, Pointer, PointerType, as_vector, emit_prefetch
from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.vectors import INT, LANES, multiply_add, splat

TURN = 4  # depths in one turn of the inner loop

_Operands = namedtuple("_Operands", "x x_strides panels width depth out out_stride fresh ahead covered pace")


@intrinsic
def interleaved(typing: Any, matrix: Any) -> Any:
    return types.int64(matrix), lambda *_: LONG(int(matrix.stored == "bfloat16"))


@intrinsic
def shrinkage(typing: Any, matrix: Any) -> Any:
    """The power of two by which a product with this matrix comes out too small."""
    return types.float32(matrix), lambda *_: ir.FloatType()(FLOAT8_SHRINK if matrix.stored == FLOAT8 else 1)


@inline
def place(matrix: Pointer, width: int, depth: int, column: int) -> int:
    """Row-major, except that bfloat16 keeps two depths in a word: a shift then widens one, and a mask the other."""
    odd = depth & interleaved(matrix)
    return (depth - odd) * width + (column << interleaved(matrix)) + odd


@intrinsic
def _tile_rows(typing: Any, panels: Any) -> Any:
    return types.int64(panels), lambda *_: LONG(TARGET.tile_rows(len(panels)))


@inline
def multiply(
    rows: int,
    x: Pointer,
    x_strides: tuple[int, int],
    panels: tuple[Pointer, ...],
    width: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    fresh: bool,
    ahead: tuple[Pointer, ...] | None,
    reach: int,
) -> None:
    """out[:rows] += x[:rows, :depth] @ panels, from zero if `fresh`.

    Meanwhile `reach` bytes are prefetched from each place ahead, if any, at an even pace.
    """
    most, covered = _tile_rows(panels), 0
    turns = uint32(rows + most - 1) // uint32(most) * uint32(depth // TURN)  # 32-bit division is far quicker
    pace = uint32(reach + turns - 1) // uint32(max(turns, 1))  # bytes in each turn
    while rows:
        taken = rows if rows <= most else min(most, rows >> 1)  # the last two share, since a tile of few rows is slow
        _tile(taken, (x, x_strides, panels, width, depth, out, out_stride, fresh, ahead, covered, pace))
        covered += depth // TURN * pace
        x += taken * x_strides[0]
        out += taken * out_stride
        rows -= taken


@intrinsic
def _tile(typing: Any, rows: Any, operands: Any) -> Any:
    kinds = _Operands(*operands)
    sides = len(kinds.panels)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = _Operands(*cgutils.unpack_tuple(builder, values[1]))
        ahead = [] if kinds.ahead == types.none else cgutils.unpack_tuple(builder, given.ahead)
        given = given._replace(
            x_strides=cgutils.unpack_tuple(builder, given.x_strides),
            panels=cgutils.unpack_tuple(builder, given.panels),
            ahead=[cgutils.pointer_add(builder, each, given.covered) for each in ahead],
        )
        done = builder.append_basic_block()
        switch = builder.switch(values[0], done)
        for count in range(1, TARGET.tile_rows(sides) + 1):
            switch.add_case(LONG(count), case := builder.append_basic_block())
            builder.position_at_end(case)
            if TARGET.holds(count, sides):
                _emit_pass(builder, kinds, given, count)
            else:
                _emit_side_by_side(builder, kinds, given, count)
            builder.branch(done)
        builder.position_at_end(done)

    return types.none(types.int64, operands), emit


def _emit_side_by_side(builder: Any, kinds: _Operands, given: _Operands, rows: int) -> None:
    """A pass for each panel. Each covers its share of what lies ahead."""
    sides = LONG(len(given.panels))
    pace = builder.udiv(builder.add(given.pace, builder.sub(sides, LONG(1))), sides)
    share = builder.mul(builder.udiv(given.depth, LONG(TURN)), pace)
    with cgutils.for_range(builder, sides) as loop:
        panel = given.panels[0]
        for side, other in enumerate(given.panels):
            panel = builder.select(builder.icmp_signed("==", loop.index, LONG(side)), other, panel)
        out = _moved(builder, given.out, loop.index, LONG(LANES))
        ahead = [cgutils.pointer_add(builder, each, builder.mul(loop.index, share)) for each in given.ahead]
        _emit_pass(builder, kinds, given._replace(panels=[panel], out=out, ahead=ahead, pace=pace), rows)


def _emit_pass(builder: Any, kinds: _Operands, given: _Operands, rows: int) -> None:
    """One run through the depth, with a sum in registers for each row and panel."""
    outs = {
        (row, side): as_vector(builder, builder.gep(line, [LONG(side * LANES)]))
        for row in range(rows)
        for line in [_moved(builder, given.out, given.out_stride, LONG(row))]
        for side in range(len(given.panels))
    }
    sums = {key: cgutils.alloca_once_value(builder, FLOAT_LANES(None)) for key in outs}
    with builder.if_then(builder.not_(given.fresh)):
        for key, out in outs.items():
            builder.store(builder.load(out, align=4), sums[key])

    # An address reaches three rows from one register. With a register for each row, the loop would run out of them.
    across, along = given.x_strides
    cursors = [
        cgutils.alloca_once_value(builder, _moved(builder, given.x, across, LONG(row))) for row in range(0, rows, 3)
    ]

    paired = kinds.x.stored == "bfloat16"
    read, link, lane = (_read_pairs, pair_dot, INT) if paired else (_read, multiply_add, ir.FloatType())

    def steps(start: Any, count: int) -> None:
        bases = [opaque(builder, builder.load(cursor)) for cursor in cursors]
        for step in range(0, count, 1 + paired):
            panels = [read(builder, kinds.panels[0], each, given.width, start, step, count) for each in given.panels]
            for row in range(rows):
                line = _moved(builder, bases[row // 3], across, LONG(row % 3))
                source = builder.bitcast(_moved(builder, line, along, LONG(step)), lane.as_pointer())
                factor = splat(builder, builder.load(source, align=4))
                for side, panel in enumerate(panels):
                    result = link(builder, factor, panel, builder.load(sums[row, side]))
                    builder.store(_pinned(builder, result), sums[row, side])
        for cursor, base in zip(cursors, bases, strict=True):
            builder.store(_moved(builder, base, along, LONG(count)), cursor)

    offset = cgutils.alloca_once_value(builder, LONG(0))
    whole = builder.and_(given.depth, LONG(-TURN))
    with cgutils.for_range_slice(builder, LONG(0), whole, LONG(TURN)) as (start, _):
        for ahead in given.ahead:
            emit_prefetch(builder, line := cgutils.pointer_add(builder, ahead, builder.load(offset)))
            if kinds.panels[0].itemsize == 2:  # these products have few rows, and a turn may have to cover two lines
                emit_prefetch(builder, cgutils.pointer_add(builder, line, CACHE_LINE))
        builder.store(builder.add(builder.load(offset), given.pace), offset)
        steps(start, TURN)
    with cgutils.for_range_slice(builder, whole, given.depth, LONG(1 + paired)) as (start, _):
        steps(start, 1 + paired)
    for key, out in outs.items():
        builder.store(builder.load(sums[key]), out, align=4)


def _moved(builder: Any, pointer: Any, stride: Any, times: Any) -> Any:
    return builder.gep(pointer, [builder.mul(stride, times)])


def _read(builder: Any, kind: PointerType, panel: Any, width: Any, start: Any, step: int, count: int) -> Any:
    """The line at `start + step`, where `start` is a multiple of `count`."""
    if kind.stored != "bfloat16":
        line = as_vector(builder, _moved(builder, panel, width, builder.add(start, LONG(step))))
        stored = builder.load(line, align=1)
        return shrunk_float8(builder, stored) if kind.stored == FLOAT8 else widen(builder, kind.stored, stored)
    pairs = _read_pairs(builder, kind, panel, width, start, step, count)
    odd = ir.IntType(1)(step & 1) if count > 1 else builder.trunc(start, ir.IntType(1))
    return builder.select(odd, half_of(builder, pairs, True), half_of(builder, pairs, False))


def _read_pairs(builder: Any, kind: PointerType, panel: Any, width: Any, start: Any, step: int, count: int) -> Any:
    """The words that hold that line, and its neighbour."""
    even = builder.add(start, LONG(step & -2)) if count > 1 else builder.and_(start, LONG(-2))
    return builder.load(as_vector(builder, _moved(builder, panel, width, even), INT), align=1)


def opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, through empty assembly, so that LLVM keeps it rather than derive it from another."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def _pinned(builder: Any, vector: Any) -> Any:
    """The same vector, through assembly that is empty but that no later read may overtake.

    Left to itself, LLVM reads the operands of later rows early, and pushes sums out of the registers to hold them.
    """
    if not TARGET.x86:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        return vector
    pieces, constraints = registers(builder, vector), "=v,0,~{memory}"
    kind = ir.FunctionType(pieces[0].type, [pieces[0].type])
    return joined(builder, [builder.asm(kind, "", constraints, [each], side_effect=True) for each in pieces])
