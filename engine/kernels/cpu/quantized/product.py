"""LLVM code for the product of some rows with one block.

A span's weights are decoded once, into registers, and the rows pass them one by one with their sums in the
first-level cache. So one loop serves any number of rows, and a result never depends on the batch or the threads.
"""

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
from engine.kernels.cpu.vectors import INT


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
                strip, passing = Strip(block, span, column, layout.width), (rows, first, builder.gep(sums, [column]))
                (_emit_integers if layout.dot else _emit_floats)(builder, layout, strip, passing)

    return types.none(matrix, types.int64, records, types.int64, sums), emit


def _emit_floats(builder: Any, layout: Layout, strip: Strip, passing: tuple[Any, ...]) -> None:
    for quad in range(0, QUADS, 2):
        weights = strip.weights(quad) + strip.weights(quad + 1)
        with _each_row(builder, layout, *passing) as (record, sums):
            total = read(builder, sums, 0, weights[0].type)
            for at, weight in enumerate(weights, 4 * quad):
                total = fused(
                    builder, spread(builder, read(builder, record, 4 * at, FLOAT), layout.width), weight, total
                )
            write(builder, sums, 0, total)


def _emit_integers(builder: Any, layout: Layout, strip: Strip, passing: tuple[Any, ...]) -> None:
    def spread_float(record: Any, at: int) -> Any:
        return spread(builder, read(builder, record, at, FLOAT), layout.width)

    quads, parts = [strip.quad(quad) for quad in range(QUADS)], range(layout.parts)
    if layout.flips:
        quads = [builder.xor(each, like(each, 128 * EACH_BYTE)) for each in quads]
    scales, offsets = [strip.scale(part) for part in parts], [strip.offset(part) for part in parts if layout.offsets]
    if moved := layout.centre - layout.zero:
        offsets = [fused(builder, scales[part], like(scales[part], moved), offsets[part]) for part in parts]
    with _each_row(builder, layout, *passing) as (record, sums):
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
def _each_row(builder: Any, layout: Layout, rows: Any, records: Any, sums: Any) -> Iterator[tuple[Any, Any]]:
    with _repeat(builder, rows) as row:
        yield tuple(
            builder.gep(first, [builder.mul(row, LONG(size))])
            for first, size in [(records, layout.record), (sums, COLUMNS)]
        )


@contextmanager
def _repeat(builder: Any, times: Any) -> Iterator[Any]:
    """A loop that runs at least once, and that LLVM does not unroll."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(LONG)
    yield index
    following = builder.add(index, LONG(1), flags=["nuw", "nsw"])
    index.add_incoming(LONG(0), before)
    index.add_incoming(following, builder.block)
    back = builder.cbranch(builder.icmp_signed("!=", following, times), body, after)
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = loop, hint  # a loop's node begins with itself
    back.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)
