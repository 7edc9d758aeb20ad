"""LLVM code for the product of some rows with one block.

A span's weights are decoded once, into registers, and the rows pass them one by one with their sums in the
first-level cache. So one loop serves any number of rows, and a result never depends on the batch or the threads.
"""

from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu.formats import SHORT
from engine.kernels.cpu.pointers import LONG
from engine.kernels.cpu.quantized import dots
from engine.kernels.cpu.quantized.decoding import EACH_BYTE, Block, Matrix, Strip
from engine.kernels.cpu.quantized.lanes import FLOAT, fused, like, read, spread, view, write
from engine.kernels.cpu.quantized.layout import COLUMNS, QUADS, Layout
from engine.kernels.cpu.quantized.rounding import GROUP, SCALE, START, SUM
from engine.kernels.cpu.tile import opaque
from engine.kernels.cpu.vectors import INT

TOGETHER = 4  # rows of an exact product, since one row's multiply-adds wait for each other

Rows = namedtuple("Rows", "number records sums")


@intrinsic
def multiply(typing: Any, matrix: Any, block: Any, records: Any, rows: Any, sums: Any) -> Any:
    """sums[:rows, :COLUMNS] += the product. There is at least one row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        operands, index, records, rows, sums = values
        block = Block(builder, Matrix(*matrix), Matrix(*cgutils.unpack_tuple(builder, operands)), index)
        layout = block.layout
        with _repeat(builder, block.spans) as span:
            block.prefetch(span)
            first = builder.gep(records, [builder.mul(builder.mul(span, rows), LONG(layout.record))])
            with _repeat(builder, LONG(COLUMNS // layout.width)) as side:
                column = builder.mul(side, LONG(layout.width))
                strip = Strip(block, span, column, layout.width)
                emit_strip = _emit_integers if layout.dot else _emit_floats
                emit_strip(builder, layout, strip, Rows(rows, first, builder.gep(sums, [column])))

    return types.none(matrix, types.int64, records, types.int64, sums), emit


def _emit_floats(builder: Any, layout: Layout, strip: Strip, rows: Rows) -> None:
    fours = builder.and_(rows.number, LONG(-TOGETHER))
    rest = Rows(builder.sub(rows.number, fours), *_moved(builder, layout, rows.records, rows.sums, fours))
    for quad in range(0, QUADS, 2):
        weights = strip.weights(quad) + strip.weights(quad + 1)
        for some, together in (rows._replace(number=fours), TOGETHER), (rest, 1):
            any_rows = builder.icmp_signed(">", some.number, LONG(0))
            with builder.if_then(any_rows), _each_row(builder, layout, some, together) as (record, sums):
                totals = [read(builder, sums, row * COLUMNS, weights[0].type) for row in range(together)]
                for at, weight in enumerate(weights, 4 * quad):
                    for row, total in enumerate(totals):
                        x = read(builder, record, row * layout.record + 4 * at, FLOAT)
                        totals[row] = fused(builder, spread(builder, x, layout.width), weight, total)
                    # Or LLVM would read later activations early, and push weights out of the registers.
                    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
                for row, total in enumerate(totals):
                    write(builder, sums, row * COLUMNS, total)


def _emit_integers(builder: Any, layout: Layout, strip: Strip, rows: Rows) -> None:
    def spread_float(record: Any, at: int) -> Any:
        return spread(builder, read(builder, record, at, FLOAT), layout.width)

    quads, parts = [strip.quad(quad) for quad in range(QUADS)], range(layout.parts)
    if layout.flips:
        quads = [builder.xor(each, like(each, 128 * EACH_BYTE)) for each in quads]
    scales, offsets = [strip.scale(part) for part in parts], [strip.offset(part) for part in parts if layout.offsets]
    if moved := layout.centre - layout.zero:
        offsets = [fused(builder, scales[part], like(scales[part], moved), offsets[part]) for part in parts]
    with _each_row(builder, layout, rows) as (record, sums):
        scaled = None
        for part, scale in enumerate(scales):
            product = builder.sitofp(_group_product(builder, layout, quads, record, part), scale.type)
            scaled = builder.fmul(product, scale) if scaled is None else fused(builder, product, scale, scaled)
        total = fused(builder, scaled, spread_float(record, SCALE), read(builder, sums, 0, scales[0].type))
        for part, offset in enumerate(offsets):
            total = fused(builder, offset, spread_float(record, SUM + part * GROUP), total)
        write(builder, sums, 0, total)


def _group_product(builder: Any, layout: Layout, quads: list[Any], record: Any, part: int) -> Any:
    assert layout.dot
    native, count = dots.is_native(layout.dot), QUADS // layout.parts
    start = read(builder, record, START + part * GROUP, INT) if layout.excess else INT(0)
    sums = spread(builder, start, layout.width)
    for quad in range(part * count, (part + 1) * count):
        x = dots.spread_quad(builder, layout.dot, record, quad, layout.width)
        if layout.short:
            pairs = dots.emit_pairs(builder, quads[quad], x, native)
            sums = view(builder, builder.add(view(builder, sums, SHORT), view(builder, pairs, SHORT)), INT)
        else:
            sums = dots.emit_dot(builder, layout.dot, sums, quads[quad], x, native)
    return dots.add_halves(builder, sums, native) if layout.short else sums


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
