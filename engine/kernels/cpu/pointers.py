"""A tensor's address as a Numba value that knows its dtype.

`pointer + n` moves by elements and `pointer[n]` reads or writes one. Floats of any dtype are read as float32, and
integers as int64. An empty tensor's pointer is false. Nothing checks a bound.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from engine.kernels.cpu.formats import STORED, narrow, widen
from engine.kernels.cpu.vectors import FLOATS, INT, LANES, WORDS, call_llvm, splat

Pointer = Any  # in a kernel's annotations
LONG = ir.IntType(64)
CACHE_LINE = 64


class PointerType(types.Type):
    def __init__(self, stored: str) -> None:
        self.stored = stored
        super().__init__(f"pointer_{stored}")

    @property
    def scalar(self) -> Any:
        return types.float32 if "float" in self.stored else types.int64

    @property
    def vector(self) -> Any:
        return FLOATS if "float" in self.stored else WORDS

    @property
    def itemsize(self) -> int:
        return 4 if self.stored == "float32" else STORED[self.stored].width // 8


@register_model(PointerType)
class PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, STORED[kind.stored].as_pointer())


def as_vector(builder: Any, pointer: Any, lane: Any = None) -> Any:
    return builder.bitcast(pointer, ir.VectorType(lane or pointer.type.pointee, LANES).as_pointer())


def emit_prefetch(builder: Any, pointer: Any) -> None:
    call_llvm(
        builder, "prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), INT(0), INT(3), INT(1)
    )


def _moved(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


for _function in operator.add, operator.iadd:
    type_callable(_function)(lambda context: lambda base, n: base if isinstance(base, PointerType) else None)
    lower_builtin(_function, PointerType, types.Integer)(_moved)

type_callable(bool)(lambda context: lambda base: types.boolean if isinstance(base, PointerType) else None)
type_callable(operator.getitem)(lambda context: lambda base, n: base.scalar if isinstance(base, PointerType) else None)
type_callable(operator.setitem)(
    lambda context: lambda base, n, _: types.none if isinstance(base, PointerType) else None
)


@lower_builtin(bool, PointerType)
def _is_set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, value = signature.args[0], builder.load(_moved(context, builder, signature, values), align=1)
    if kind.vector == WORDS:
        return (builder.zext if kind.stored == "uint8" else builder.sext)(value, LONG)
    return builder.extract_element(widen(builder, kind.stored, splat(builder, value)), INT(0))


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Number)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    value = context.cast(builder, values[2], signature.args[2], kind.scalar)
    if kind.vector == WORDS:
        value = builder.trunc(value, STORED[kind.stored])
    else:
        value = builder.extract_element(narrow(builder, kind.stored, splat(builder, value)), INT(0))
    builder.store(value, _moved(context, builder, signature, values), align=1)
    return context.get_dummy_value()


@intrinsic
def load(typing: Any, pointer: Any, count: Any) -> Any:
    """The next 16 elements. If `count` is less, only that many are read, and zeros follow them."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = as_vector(builder, values[0])
        result, tail = (cgutils.alloca_once(builder, source.type.pointee) for _ in range(2))
        with builder.if_else(builder.icmp_signed(">=", values[1], LONG(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(source, align=1), result)
            with part:
                builder.store(source.type.pointee(None), tail)
                cgutils.raw_memcpy(builder, tail, source, values[1], pointer.itemsize)
                builder.store(builder.load(tail), result)
        return widen(builder, pointer.stored, builder.load(result))

    return pointer.vector(pointer, types.int64), emit


@intrinsic
def store(typing: Any, pointer: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes, or all 16."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, stored = as_vector(builder, values[0]), narrow(builder, pointer.stored, values[2])
        with builder.if_else(builder.icmp_signed(">=", values[1], LONG(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(stored, target, align=1)
            with part:
                tail = cgutils.alloca_once_value(builder, stored)
                cgutils.raw_memcpy(builder, target, tail, values[1], pointer.itemsize)

    return types.none(pointer, types.int64, pointer.vector), emit


@intrinsic
def move(typing: Any, source: Any, target: Any) -> Any:
    """Copy one element, without converting it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(builder.load(values[0], align=1), values[1], align=1)

    return types.none(source, source), emit


@intrinsic
def prefetch(typing: Any, pointer: Any, count: Any) -> Any:
    """Start fetching `count` elements. Any address will do: a prefetch cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        with cgutils.for_range_slice(builder, LONG(0), values[1], LONG(CACHE_LINE // pointer.itemsize)) as (index, _):
            emit_prefetch(builder, builder.gep(values[0], [index]))

    return types.none(pointer, types.int64), emit


@intrinsic
def pointer_like(typing: Any, model: Any, address: Any) -> Any:
    """An integer or another pointer, as a pointer to `model`'s dtype."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(address, PointerType) else builder.inttoptr
        return convert(values[1], values[0].type)

    return model(model, address), emit


@intrinsic
def address(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, values: builder.ptrtoint(*values, LONG)


@intrinsic
def read_int32(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sext(builder.load(builder.inttoptr(values[0], INT.as_pointer())), LONG)

    return types.int64(types.int64), emit


@intrinsic
def as_words(typing: Any, pointer: Any) -> Any:
    return PointerType("int32")(pointer), lambda context, builder, _, values: builder.bitcast(*values, INT.as_pointer())


@intrinsic
def item_bytes(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda *_: LONG(pointer.itemsize)
