"""Vectors of 16 lanes as Numba values, with Python's operators.

LLVM maps one to a register of AVX-512, two of AVX2 or four of NEON, so a kernel is written once. Lanes are floats,
unsigned 32-bit words or the flags that a comparison gives. A number beside a vector stands for 16 of itself.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vector = Any  # in a kernel's annotations
LANES = 16
INT = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"vector_{lane}")


FLOATS, DOUBLES = VectorType(types.float32), VectorType(types.float64)
WORDS, FLAGS = VectorType(types.uint32), VectorType(types.boolean)


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.lane).get_value_type(), LANES))


def splat(builder: Any, value: Any) -> Any:
    blank = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, value, INT(0)), blank, ir.VectorType(INT, LANES)(None))


def words(value: int | list[int]) -> Any:
    return ir.VectorType(INT, LANES)(value if isinstance(value, list) else [value] * LANES)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def multiply_add(builder: Any, *operands: Any) -> Any:
    return call_llvm(builder, "fmuladd.v16f32", operands[0].type, *operands)


def _first_vector(*kinds: Any) -> VectorType | None:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _spread(context: Any, builder: Any, kinds: Any, values: Any, vector: Any) -> list[Any]:
    return [
        value if isinstance(kind, VectorType) else splat(builder, context.cast(builder, value, kind, vector.lane))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Any, emit: Callable[[Any, bool, Any, Any], Any], result: VectorType | None = None) -> None:
    def typer(left: Any, right: Any) -> VectorType | None:
        vector = _first_vector(left, right)
        fits = all(kind == vector or isinstance(kind, types.Number) for kind in (left, right))
        return (result or vector) if vector and fits else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _first_vector(*signature.args)
        return emit(builder, vector in (FLOATS, DOUBLES), *_spread(context, builder, signature.args, values, vector))

    type_callable(function)(lambda context: typer)
    for kinds in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str, on_floats: str, on_words: str) -> None:
    for function in getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"):
        _define(function, lambda builder, real, a, b: getattr(builder, on_floats if real else on_words)(a, b))


def _comparison(function: Any, symbol: str) -> None:
    def emit(builder: Any, real: bool, left: Any, right: Any) -> Any:
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return (on_floats if real else builder.icmp_unsigned)(symbol, left, right)

    _define(function, emit, FLAGS)


for _names in [("add", "fadd", "add"), ("sub", "fsub", "sub"), ("mul", "fmul", "mul"), ("truediv", "fdiv", "")]:
    _arithmetic(*_names)
for _name, _instruction in {"and": "and_", "or": "or_", "xor": "xor", "lshift": "shl", "rshift": "lshr"}.items():
    _arithmetic(_name, "", _instruction)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _comparison(getattr(operator, _name), _symbol)


@intrinsic
def floats(typing: Any, value: Any) -> Any:
    """16 of a number, or the values of words."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if value == WORDS:
            return builder.uitofp(values[0], context.get_value_type(FLOATS))
        return _spread(context, builder, [value], values, FLOATS)[0]

    return FLOATS(value), emit


@intrinsic
def doubles(typing: Any, value: Any) -> Any:
    return DOUBLES(FLOATS), lambda context, builder, _, values: builder.fpext(*values, context.get_value_type(DOUBLES))


@intrinsic
def reinterpret(typing: Any, value: Any) -> Any:
    """The bits of floats or the floats of bits, for a vector or for one number."""
    if isinstance(value, VectorType):
        signature = (WORDS if value == FLOATS else FLOATS)(value)
    else:
        signature = types.int32(types.float32) if isinstance(value, types.Float) else types.float32(types.int32)
    result = signature.return_type
    return signature, lambda context, builder, _, values: builder.bitcast(*values, context.get_value_type(result))


@intrinsic
def lanes(typing: Any) -> Any:
    """The words 0 to 15."""
    return WORDS(), lambda *_: words(list(range(LANES)))


@intrinsic
def where(typing: Any, flags: Any, yes: Any, no: Any) -> Any:
    result = _first_vector(yes, no) or FLOATS

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*_spread(context, builder, signature.args, values, result))

    return result(FLAGS, yes, no), emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where there is one. Plain operators are never fused."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return multiply_add(builder, *_spread(context, builder, signature.args, values, FLOATS))

    return FLOATS(a, b, c), emit


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def reduce(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (value,) = values
            for distance in 8, 4, 2, 1:
                swapped = builder.shuffle_vector(value, value, words([lane ^ distance for lane in range(LANES)]))
                value = combine(builder, value, swapped)
            return builder.extract_element(value, INT(0))

        return vector.lane(vector), emit

    return intrinsic(reduce)


total = _reduction(lambda builder, a, b: builder.fadd(a, b))
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def flag_bits(typing: Any, flags: Any) -> Any:
    """An integer with one bit for each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(FLAGS), emit
