"""LLVM vectors of any length."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir

from engine.kernels.cpu.pair_dot import joined
from engine.kernels.cpu.vectors import INT, call_llvm

BYTE, FLOAT = ir.IntType(8), ir.FloatType()


def like(vector: Any, value: float) -> Any:
    """A constant."""
    return vector.type([value] * vector.type.count)


def view(builder: Any, vector: Any, lane: ir.IntType) -> Any:
    """The same bits as integers of another size."""
    return builder.bitcast(vector, ir.VectorType(lane, vector.type.count * vector.type.element.width // lane.width))


def pick(builder: Any, vector: Any, indices: Iterable[int], second: Any = None) -> Any:
    chosen = list(indices)
    return builder.shuffle_vector(vector, second or vector.type(ir.Undefined), ir.VectorType(INT, len(chosen))(chosen))


def spread(builder: Any, value: Any, count: int) -> Any:
    return pick(builder, builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, INT(0)), [0] * count)


def read(builder: Any, pointer: Any, at: int, kind: Any) -> Any:
    """What lies `at` elements further on, as that type."""
    return builder.load(builder.bitcast(builder.gep(pointer, [INT(at)]), kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, at: int, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [INT(at)]), value.type.as_pointer()), align=1)


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def in_pieces(builder: Any, size: int, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply what takes and gives vectors of `size` lanes."""
    count = vectors[0].type.count
    pieces = [
        emit(*(pick(builder, each, (min(lane, count) for lane in range(first, first + size))) for each in vectors))
        for first in range(0, count, size)
    ]
    return pick(builder, joined(builder, pieces), range(count))
