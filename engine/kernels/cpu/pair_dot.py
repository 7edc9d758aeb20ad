"""The instruction that multiplies two pairs of bfloat16 in each lane, and adds both products to a float32."""

from typing import Any

from llvmlite import ir

from engine.kernels.cpu.formats import FLOAT_LANES
from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.vectors import INT, call_llvm, multiply_add, words


class _BfloatType(ir.Type):
    """llvmlite has none."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BfloatType()


def pair_dot(builder: Any, left: Any, right: Any, sums: Any, native: bool = TARGET.bfloat16_dot) -> Any:
    """`left` and `right` are words. The portable form adds in the order of vdpbf16ps, and is there to check it."""
    if not native:
        for odd in True, False:
            sums = multiply_add(builder, half_of(builder, left, odd), half_of(builder, right, odd), sums)
        return sums
    name = "x86.avx512bf16.dpbf16ps.512" if TARGET.x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
    shorts = ir.VectorType(_BFLOAT, 2 * TARGET.register_lanes)
    results = [
        call_llvm(builder, name, before.type, before, builder.bitcast(first, shorts), builder.bitcast(second, shorts))
        for before, first, second in zip(*(registers(builder, each) for each in (sums, left, right)), strict=True)
    ]
    return joined(builder, results)


def half_of(builder: Any, pairs: Any, odd: bool) -> Any:
    """The first or the second bfloat16 of each word, as a float32."""
    return builder.bitcast(builder.and_(pairs, words(-1 << 16)) if odd else builder.shl(pairs, words(16)), FLOAT_LANES)


def registers(builder: Any, vector: Any) -> list[Any]:
    size, count = TARGET.register_lanes, vector.type.count
    return [vector] if size == count else [_picked(builder, vector, vector, at, size) for at in range(0, count, size)]


def joined(builder: Any, pieces: list[Any]) -> Any:
    """The inverse of `registers`."""
    while len(pieces) > 1:
        size = 2 * pieces[0].type.count
        pieces = [_picked(builder, *pair, 0, size) for pair in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _picked(builder: Any, first: Any, second: Any, start: int, count: int) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT, count)(list(range(start, start + count))))
