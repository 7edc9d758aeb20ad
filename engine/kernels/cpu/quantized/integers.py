"""LLVM code for the product of a span's codes with the rounded activations of a few rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from engine.kernels.cpu.barriers import fence, pinned
from engine.kernels.cpu.formats import SHORT
from engine.kernels.cpu.pointers import CACHE_LINE
from engine.kernels.cpu.quantized import dots
from engine.kernels.cpu.quantized.decoding import EACH_BYTE, Strip
from engine.kernels.cpu.quantized.lanes import FLOAT, fused, like, read, spread, view, write
from engine.kernels.cpu.quantized.layout import COLUMNS, QUADS, Layout
from engine.kernels.cpu.quantized.rounding import GROUP, SCALE, START, SUM
from engine.kernels.cpu.vectors import INT

Source = Callable[[], Any]  # emits what gets a vector, where it is needed


class Weights(NamedTuple):
    quads: Sequence[Source]
    scales: Sequence[Source]  # for each group
    offsets: Sequence[Source]


def decoded(builder: Any, layout: Layout, strip: Strip) -> Weights:
    def quad(index: int) -> Any:
        codes = strip.quad(index)
        return builder.xor(codes, like(codes, 128 * EACH_BYTE)) if layout.flips else codes

    def offset(part: int) -> Any:
        given, moved = strip.offset(part), layout.centre - layout.zero
        return fused(builder, strip.scale(part), like(given, moved), given) if moved else given

    counts = (quad, QUADS), (strip.scale, layout.parts), (offset, layout.parts * layout.offsets)
    return Weights(*([partial(emit, index) for index in range(count)] for emit, count in counts))


def in_registers(weights: Weights) -> Weights:
    return Weights(*([partial(lambda value: value, source()) for source in sources] for sources in weights))


def on_stack(builder: Any, layout: Layout, weights: Weights) -> Weights:
    """The empty assembly makes LLVM read each from there, rather than hold it in a register."""

    def stored(source: Source) -> Source:
        value = source()
        place = cgutils.alloca_once(builder, value.type)
        place.align = CACHE_LINE
        builder.store(value, place, align=CACHE_LINE)
        builder.asm(ir.FunctionType(ir.VoidType(), [place.type]), "", "r,~{memory}", [place], side_effect=True)
        return partial(builder.load, place, align=CACHE_LINE)

    quads = weights.quads if layout.bits == 8 else list(map(stored, weights.quads))  # bytes need no decoding
    return Weights(quads, list(map(stored, weights.scales)), list(map(stored, weights.offsets)))


def emit_tile(builder: Any, layout: Layout, weights: Weights, records: Any, sums: Any, rows: int) -> None:
    def spread_float(row: int, at: int) -> Any:
        return spread(builder, read(builder, records, row * layout.record + at, FLOAT), layout.width)

    assert layout.dot
    scaled: list[Any] = [None] * rows
    for part, source in enumerate(weights.scales):
        for row, integers in enumerate(_group_products(builder, layout, weights, records, rows, part)):
            scale = source()
            words = dots.add_halves(builder, integers, dots.is_native(layout.dot)) if layout.short else integers
            product = builder.sitofp(words, scale.type)
            scaled[row] = fused(builder, product, scale, scaled[row]) if part else builder.fmul(product, scale)
            if part < layout.parts - 1:
                scaled[row] = _settled(builder, layout, scaled[row])
                continue
            total = read(builder, sums, row * COLUMNS, scale.type)
            total = fused(builder, scaled[row], spread_float(row, SCALE), total)
            for group, offset in enumerate(weights.offsets):
                total = fused(builder, offset(), spread_float(row, SUM + group * GROUP), total)
            write(builder, sums, row * COLUMNS, total)
            if layout.tiled:
                fence(builder)


def _group_products(builder: Any, layout: Layout, weights: Weights, records: Any, rows: int, part: int) -> list[Any]:
    assert layout.dot
    native, count = dots.is_native(layout.dot), QUADS // layout.parts
    places = [builder.gep(records, [INT(row * layout.record)]) for row in range(rows)]
    starts = [read(builder, record, START + part * GROUP, INT) if layout.excess else INT(0) for record in places]
    sums = [spread(builder, start, layout.width) for start in starts]
    for quad in range(part * count, (part + 1) * count):
        codes = weights.quads[quad]()
        for row, record in enumerate(places):
            x = dots.spread_quad(builder, layout.dot, record, quad, layout.width)
            if layout.short:
                pairs = view(builder, dots.emit_pairs(builder, codes, x, native), SHORT)
                total = view(builder, builder.add(view(builder, sums[row], SHORT), pairs), INT)
            else:
                total = dots.emit_dot(builder, layout.dot, sums[row], codes, x, native)
            sums[row] = _settled(builder, layout, total)
    return sums


def _settled(builder: Any, layout: Layout, vector: Any) -> Any:
    return pinned(builder, vector) if layout.tiled else vector
