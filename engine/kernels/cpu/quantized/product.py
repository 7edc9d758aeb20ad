"""LLVM code for the product of some rows with one block.

A span's weights are decoded once, and the rows pass them with their sums in the first-level cache. Every loop does the
same arithmetic for a row, so a result never depends on the batch or the threads.
"""

from collections import namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu.barriers import fence, opaque
from engine.kernels.cpu.pointers import LONG
from engine.kernels.cpu.quantized import integers
from engine.kernels.cpu.quantized.decoding import Block, Matrix, Strip
from engine.kernels.cpu.quantized.lanes import FLOAT, fused, read, spread, write
from engine.kernels.cpu.quantized.layout import COLUMNS, QUADS, Layout

FLOAT_ROWS = 4  # of a tile, since one row's multiply-adds wait for each other
TILED_ROWS = 2  # whose sums take half of the registers
HELD_ROWS = 4  # whose sums fit in the registers of AVX-512, beside the weights of a span

Rows = namedtuple("Rows", "number records sums")


@intrinsic
def multiply(typing: Any, matrix: Any, block: Any, records: Any, rows: Any, sums: Any) -> Any:
    """sums[:rows, :COLUMNS] += the product. There is at least one row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        operands, index, records, rows, sums = values
        block = Block(builder, Matrix(*matrix), Matrix(*cgutils.unpack_tuple(builder, operands)), index)
        if not block.layout.tiled:
            _emit_block(block, Rows(rows, records, sums), _emit_integers if block.layout.dot else _emit_floats)
            return
        with builder.if_else(builder.icmp_signed("==", rows, LONG(1))) as (alone, several):
            with alone:
                _emit_block(block, Rows(LONG(1), records, sums), _emit_lone_row)
            with several:
                _emit_block(block, Rows(rows, records, sums), _emit_tiles)

    return types.none(matrix, types.int64, records, types.int64, sums), emit


def _emit_block(block: Block, rows: Rows, emit_strip: Callable[[Any, Layout, Strip, Rows], None]) -> None:
    builder, layout = block.builder, block.layout
    with _repeat(builder, block.spans) as span:
        block.prefetch(span)
        first = builder.gep(rows.records, [builder.mul(builder.mul(span, rows.number), LONG(layout.record))])
        with _repeat(builder, LONG(COLUMNS // layout.width)) as side:
            column = builder.mul(side, LONG(layout.width))
            strip = Strip(block, span, column, layout.width)
            emit_strip(builder, layout, strip, Rows(rows.number, first, builder.gep(rows.sums, [column])))


def _emit_floats(builder: Any, layout: Layout, strip: Strip, rows: Rows) -> None:
    for quad in range(0, QUADS, 2):
        weights = strip.weights(quad) + strip.weights(quad + 1)
        for record, sums, together in _tiles(builder, layout, rows, FLOAT_ROWS):
            totals = [read(builder, sums, row * COLUMNS, weights[0].type) for row in range(together)]
            for at, weight in enumerate(weights, 4 * quad):
                for row, total in enumerate(totals):
                    x = read(builder, record, row * layout.record + 4 * at, FLOAT)
                    totals[row] = fused(builder, spread(builder, x, layout.width), weight, total)
                fence(builder)
            for row, total in enumerate(totals):
                write(builder, sums, row * COLUMNS, total)


def _emit_integers(builder: Any, layout: Layout, strip: Strip, rows: Rows) -> None:
    weights = integers.in_registers(integers.decoded(builder, layout, strip))
    for record, sums, together in _tiles(builder, layout, rows, HELD_ROWS if layout.width == COLUMNS else 1):
        integers.emit_tile(builder, layout, weights, record, sums, together)


def _emit_lone_row(builder: Any, layout: Layout, strip: Strip, rows: Rows) -> None:
    integers.emit_tile(builder, layout, integers.decoded(builder, layout, strip), rows.records, rows.sums, 1)


def _emit_tiles(builder: Any, layout: Layout, strip: Strip, rows: Rows) -> None:
    weights = integers.on_stack(builder, layout, integers.decoded(builder, layout, strip))
    for record, sums, together in _tiles(builder, layout, rows, TILED_ROWS):
        integers.emit_tile(builder, layout, weights, record, sums, together)


def _tiles(builder: Any, layout: Layout, rows: Rows, size: int) -> Iterator[tuple[Any, Any, int]]:
    """The bodies of two loops: over tiles of `size` rows, a power of two, and over the rows that are left."""
    whole = builder.and_(rows.number, LONG(-size))
    rest = Rows(builder.sub(rows.number, whole), *_moved(builder, layout, rows.records, rows.sums, whole))
    for some, together in [(rows._replace(number=whole), size), (rest, 1)][: min(size, 2)]:
        any_rows = builder.icmp_signed(">", some.number, LONG(0))
        with builder.if_then(any_rows), _each_row(builder, layout, some, together) as (record, sums):
            yield record, sums, together


@contextmanager
def _each_row(builder: Any, layout: Layout, rows: Rows, together: int = 1) -> Iterator[list[Any]]:
    """By pointers that LLVM cannot turn into one index: on Intel's, an indexed operand costs an instruction."""
    _, end = _moved(builder, layout, rows.records, rows.sums, rows.number)
    with _loop(builder, end, rows.records, rows.sums) as values:
        yield values
        values[:] = [opaque(builder, each) for each in _moved(builder, layout, values[0], values[1], LONG(together))]


def _moved(builder: Any, layout: Layout, records: Any, sums: Any, rows: Any) -> list[Any]:
    sizes = (records, layout.record), (sums, COLUMNS)
    return [builder.gep(pointer, [builder.mul(rows, LONG(size))]) for pointer, size in sizes]


@contextmanager
def _repeat(builder: Any, times: Any) -> Iterator[Any]:
    with _loop(builder, times, LONG(0)) as values:
        yield values[0]
        values[0] = builder.add(values[0], LONG(1))


@contextmanager
def _loop(builder: Any, end: Any, *starts: Any) -> Iterator[list[Any]]:
    """The body replaces the values with the next turn's, until the last is `end`. LLVM does not unroll it."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    phis = [builder.phi(each.type) for each in starts]
    yield (values := list(phis))
    for phi, start, following in zip(phis, starts, values, strict=True):
        phi.add_incoming(start, before)
        phi.add_incoming(following, builder.block)
    back = builder.cbranch(builder.icmp_unsigned("!=", values[-1], end), body, after)
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    loop.operands = loop, hint  # a loop's node begins with itself
    back.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)
