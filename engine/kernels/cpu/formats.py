"""LLVM code that converts vectors between float32 and the dtype they are stored in."""

from typing import Any

from llvmlite import ir

from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.vectors import INT, LANES, words

SHORT = ir.IntType(16)
STORED = {"float32": ir.FloatType(), "bfloat16": SHORT, "float16": SHORT, "int32": INT, "int64": ir.IntType(64)}
STORED["uint8"] = ir.IntType(8)
FLOAT_LANES, HALF_LANES, WORD_LANES, SHORT_LANES = (
    ir.VectorType(lane, LANES) for lane in (ir.FloatType(), ir.HalfType(), INT, SHORT)
)
INFINITY, HALF_INFINITY = 0x7F800000, 0x7C00


def widen(builder: Any, dtype: str, stored: Any) -> Any:
    if dtype == "uint8":
        return builder.zext(stored, WORD_LANES)
    if STORED[dtype] != SHORT:
        return stored
    if dtype == "float16" and TARGET.converts_float16:
        return builder.fpext(builder.bitcast(stored, HALF_LANES), FLOAT_LANES)
    bits = builder.zext(stored, WORD_LANES)
    wide = builder.shl(bits, words(16)) if dtype == "bfloat16" else _from_float16(builder, bits)
    return builder.bitcast(wide, FLOAT_LANES)


def narrow(builder: Any, dtype: str, values: Any) -> Any:
    """Rounds to the nearest, and a tie to the even one, as torch does."""
    if STORED[dtype] != SHORT:
        return values
    if dtype == "float16" and TARGET.converts_float16:
        return builder.bitcast(builder.fptrunc(values, HALF_LANES), SHORT_LANES)
    bits = builder.bitcast(values, WORD_LANES)
    short = _rounded(builder, bits, 16) if dtype == "bfloat16" else _to_float16(builder, bits)
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.trunc(builder.select(is_nan, words(0x7FC0), short), SHORT_LANES)  # a NaN in both dtypes


def _rounded(builder: Any, bits: Any, dropped: int) -> Any:
    odd = builder.and_(builder.lshr(bits, words(dropped)), words(1))
    return builder.lshr(builder.add(builder.add(bits, odd), words((1 << dropped - 1) - 1)), words(dropped))


def _from_float16(builder: Any, bits: Any) -> Any:
    size = builder.and_(bits, words(0x7FFF))
    moved = builder.shl(size, words(13))
    rebiased = builder.fmul(builder.bitcast(moved, FLOAT_LANES), FLOAT_LANES([2.0**112] * LANES))
    finite = builder.icmp_unsigned("<", size, words(HALF_INFINITY))
    wide = builder.select(finite, builder.bitcast(rebiased, WORD_LANES), builder.or_(moved, words(INFINITY)))
    return builder.or_(wide, builder.shl(builder.xor(bits, size), words(16)))


def _to_float16(builder: Any, bits: Any) -> Any:
    size = builder.and_(bits, words(0x7FFFFFFF))
    normal = _rounded(builder, builder.sub(size, words(112 << 23)), 13)
    # Beside 0.5 a float32 has the spacing of float16's subnormals, so the addition does the rounding.
    beside_half = builder.fadd(builder.bitcast(size, FLOAT_LANES), FLOAT_LANES([0.5] * LANES))
    subnormal = builder.sub(builder.bitcast(beside_half, WORD_LANES), words(126 << 23))
    short = builder.select(builder.icmp_unsigned("<", size, words(127 - 14 << 23)), subnormal, normal)
    short = builder.select(builder.icmp_unsigned("<", size, words(127 + 16 << 23)), short, words(HALF_INFINITY))
    return builder.or_(short, builder.lshr(builder.xor(bits, size), words(16)))
