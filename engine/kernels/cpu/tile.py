"""The one matrix product behind both `linear` and attention: a few rows times a few panels of 16 columns.

A panel is part of a matrix of [depth, width], stored as `place` says. Each result is one chain of multiply-adds
in order of depth, so it does not depend on the tile's shape, the batch or the threads. The rows are float32, or
bfloat16 like the panels: then each link of the chain is a `pair_dot`, and the depth must be even.
"""

from collections import namedtuple
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu.barriers import opaque, pinned
from engine.kernels.cpu.compiler import inline
from engine.kernels.cpu.formats import FLOAT8, FLOAT8_SHRINK, FLOAT_LANES, shrunk_float8, widen
from engine.kernels.cpu.pair_dot import half_of, pair_dot
from engine.kernels.cpu.pointers import CACHE_LINE, LONG, Pointer, PointerType, as_vector, emit_prefetch
from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.vectors import INT, LANES, multiply_add, splat

TURN = 4  # depths in one turn of the inner loop

_Operands = namedtuple("_Operands", "x x_strides panels width depth out out_stride fresh ahead pace")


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
def multiply(
    typing: Any,
    rows: Any,
    x: Any,
    x_strides: Any,
    panels: Any,
    width: Any,
    depth: Any,
    out: Any,
    out_stride: Any,
    fresh: Any,
    ahead: Any,
    reach: Any,
) -> Any:
    """out[:rows] += x[:rows, :depth] @ panels, from zero if `fresh`.

    Meanwhile `reach` bytes are prefetched from each place ahead, if any, at an even pace. If `rows` is a tuple of one
    number, that is a multiple of `Target.tile_rows`, and no smaller tile is compiled.
    """
    long, most = types.int64, TARGET.tile_rows(len(panels))
    whole = isinstance(rows, types.BaseTuple)
    kinds = _Operands(x, types.UniTuple(long, 2), panels, long, long, out, long, types.boolean, ahead, long)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, given = builder.extract_value(values[0], 0) if whole else values[0], _Operands(*values[1:])
        ahead = [] if kinds.ahead == types.none else cgutils.unpack_tuple(builder, given.ahead)
        x_strides, panels = (cgutils.unpack_tuple(builder, each) for each in (given.x_strides, given.panels))
        turns, tiles = builder.udiv(given.depth, LONG(TURN)), _divided_up(builder, rows, LONG(most))
        pace = _divided_up(builder, given.pace, builder.mul(tiles, turns))
        done = cgutils.alloca_once_value(builder, LONG(0))
        with cgutils.for_range(builder, tiles) as loop:
            first = builder.load(done)
            taken = LONG(most) if whole else _taken(builder, builder.sub(rows, first), most)
            builder.store(builder.add(first, taken), done)
            covered = builder.mul(loop.index, builder.mul(turns, pace))
            tile = given._replace(
                x=_moved(builder, given.x, x_strides[0], first),
                x_strides=x_strides,
                panels=panels,
                out=_moved(builder, given.out, given.out_stride, first),
                ahead=[cgutils.pointer_add(builder, each, covered) for each in ahead],
                pace=pace,
            )
            _emit_tile(builder, kinds, tile, taken, range(most if whole else 1, most + 1))

    return types.none(types.UniTuple(long, 1) if whole else long, *kinds), emit


def _divided_up(builder: Any, number: Any, divisor: Any) -> Any:
    """In 32 bits, which is far quicker. A divisor of 0 counts as 1."""
    divisor = builder.select(builder.icmp_signed("==", divisor, LONG(0)), LONG(1), divisor)
    number = builder.add(number, builder.sub(divisor, LONG(1)))
    return builder.zext(builder.udiv(builder.trunc(number, INT), builder.trunc(divisor, INT)), LONG)


def _taken(builder: Any, left: Any, most: int) -> Any:
    """The next tile's rows. The last two share, since a tile of few rows is slow."""
    share = builder.select(builder.icmp_signed("<", left, LONG(2 * most)), builder.lshr(left, LONG(1)), LONG(most))
    return builder.select(builder.icmp_signed("<=", left, LONG(most)), left, share)


def _emit_tile(builder: Any, kinds: _Operands, given: _Operands, rows: Any, counts: range) -> None:
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for count in counts:
        switch.add_case(LONG(count), case := builder.append_basic_block())
        builder.position_at_end(case)
        emit = _emit_pass if TARGET.holds(count, len(given.panels)) else _emit_side_by_side
        emit(builder, kinds, given, count)
        builder.branch(done)
    builder.position_at_end(done)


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
        held = {key: builder.load(each) for key, each in sums.items()}
        for step in range(0, count, 1 + paired):
            panels = [read(builder, kinds.panels[0], each, given.width, start, step, count) for each in given.panels]
            for row in range(rows):
                line = _moved(builder, bases[row // 3], across, LONG(row % 3))
                source = builder.bitcast(_moved(builder, line, along, LONG(step)), lane.as_pointer())
                factor = splat(builder, builder.load(source, align=4))
                for side, panel in enumerate(panels):
                    held[row, side] = pinned(builder, link(builder, factor, panel, held[row, side]))
        for key, each in held.items():
            builder.store(each, sums[key])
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
    if count > 1:
        return half_of(builder, pairs, step % 2 == 1)
    odd = builder.trunc(start, ir.IntType(1))
    return builder.select(odd, half_of(builder, pairs, True), half_of(builder, pairs, False))


def _read_pairs(builder: Any, kind: PointerType, panel: Any, width: Any, start: Any, step: int, count: int) -> Any:
    """The words that hold that line, and its neighbour."""
    even = builder.add(start, LONG(step & -2)) if count > 1 else builder.and_(start, LONG(-2))
    return builder.load(as_vector(builder, _moved(builder, panel, width, even), INT), align=1)
