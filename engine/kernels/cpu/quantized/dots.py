"""All that differs between processors. Vectors are of words, whose four bytes are what is multiplied.

Each instruction is also spelled in plain LLVM, so that any processor can run another's variant.
"""

from typing import Any

from llvmlite import ir

from engine.kernels.cpu.formats import SHORT
from engine.kernels.cpu.quantized.lanes import BYTE, in_pieces, like, pick, read, spread, view
from engine.kernels.cpu.target import TARGET, ByteDot
from engine.kernels.cpu.vectors import INT, call_llvm

_X86 = {8: "x86.avx2.{}", 16: "x86.avx512.{}.512"}


def is_native(variant: ByteDot) -> bool:
    return variant == TARGET.byte_dot or (variant, TARGET.byte_dot) == ("pairs", "vnni")


def emit_dot(builder: Any, variant: ByteDot, sums: Any, codes: Any, x: Any, native: bool) -> Any:
    """Adds four products to each sum. `x` is signed, and `codes` are unsigned except for sdot."""
    if variant == "pairs":
        return builder.add(sums, add_halves(builder, emit_pairs(builder, codes, x, native), native))
    if not native:
        products = _products(builder, codes, x, signed=variant == "sdot")
        return builder.add(sums, _add_neighbours(builder, _add_neighbours(builder, products)))

    def emit(sums: Any, codes: Any, x: Any) -> Any:
        name = f"x86.avx512.vpdpbusd.{32 * sums.type.count}" if variant == "vnni" else "aarch64.neon.sdot.v4i32.v16i8"
        return call_llvm(builder, name, sums.type, sums, view(builder, codes, BYTE), view(builder, x, BYTE))

    return in_pieces(builder, _register(codes), emit, sums, codes, x)


def emit_pairs(builder: Any, codes: Any, x: Any, native: bool) -> Any:
    """Each half of a word gets the sum of two products, or the nearest that it can hold."""
    if native:
        return _x86(builder, "pmadd.ub.sw" if _register(codes) == 8 else "pmaddubs.w", BYTE, SHORT, codes, x)
    sums = _add_neighbours(builder, _products(builder, codes, x, signed=False))
    for beyond, limit in (">", (1 << 15) - 1), ("<", -1 << 15):
        sums = builder.select(builder.icmp_signed(beyond, sums, like(sums, limit)), like(sums, limit), sums)
    return view(builder, builder.trunc(sums, ir.VectorType(SHORT, sums.type.count)), INT)


def add_halves(builder: Any, halves: Any, native: bool) -> Any:
    if native:
        name = "pmadd.wd" if _register(halves) == 8 else "pmaddw.d"
        return _x86(builder, name, SHORT, INT, halves, like(halves, 0x10001))
    shorts = view(builder, halves, SHORT)
    return _add_neighbours(builder, builder.sext(shorts, ir.VectorType(INT, shorts.type.count)))


def look_up(builder: Any, table: list[int], codes: Any) -> Any:
    """The table's entry for each byte, which is below 16."""
    entries = ir.VectorType(BYTE, 16)(table)
    if is_native("pairs") and codes.type.count >= 4:  # a narrower vector would not hold the table
        tables = view(builder, pick(builder, entries, [at % 16 for at in range(4 * codes.type.count)]), INT)
        return _x86(builder, "pshuf.b", BYTE, BYTE, tables, codes)
    if is_native("sdot"):

        def emit(piece: Any) -> Any:
            found = call_llvm(builder, "aarch64.neon.tbl1.v16i8", entries.type, entries, view(builder, piece, BYTE))
            return view(builder, found, INT)

        return in_pieces(builder, 4, emit, codes)
    found = indices = view(builder, codes, BYTE)
    for index, entry in enumerate(table):
        found = builder.select(builder.icmp_unsigned("==", indices, like(indices, index)), like(indices, entry), found)
    return view(builder, found, INT)


def spread_quad(builder: Any, variant: ByteDot, record: Any, quad: int, width: int) -> Any:
    """Four activations in every lane. x86 spreads a word as it loads it, and sdot picks one from a register."""
    if variant == "sdot":
        return pick(builder, read(builder, record, quad // 4 * 16, ir.VectorType(INT, 4)), [quad % 4] * width)
    return spread(builder, read(builder, record, 4 * quad, INT), width)


def _register(vector: Any) -> int:
    return min(TARGET.register_lanes, max(vector.type.count, 8))


def _x86(builder: Any, name: str, taken: ir.IntType, given: ir.IntType, *operands: Any) -> Any:
    size = _register(operands[0])
    result = ir.VectorType(given, 32 * size // given.width)

    def emit(*pieces: Any) -> Any:
        arguments = (view(builder, each, taken) for each in pieces)
        return view(builder, call_llvm(builder, _X86[size].format(name), result, *arguments), INT)

    return in_pieces(builder, size, emit, *operands)


def _products(builder: Any, codes: Any, x: Any, signed: bool) -> Any:
    wide = ir.VectorType(INT, 4 * codes.type.count)
    widened = (builder.sext if signed else builder.zext)(view(builder, codes, BYTE), wide)
    return builder.mul(widened, builder.sext(view(builder, x, BYTE), wide))


def _add_neighbours(builder: Any, values: Any) -> Any:
    return builder.add(*(pick(builder, values, range(first, values.type.count, 2)) for first in (0, 1)))
