"""What compiled code needs in order to share work: atomic int64 words, and calls by address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu.pointers import LONG
from engine.kernels.cpu.target import TARGET
from engine.kernels.cpu.vectors import call_llvm


@intrinsic
def read(typing: Any, word: Any) -> Any:
    return types.int64(word), lambda context, builder, _, values: builder.load_atomic(*values, "seq_cst", 8)


@intrinsic
def publish(typing: Any, word: Any, value: Any) -> Any:
    """Whoever reads the value also sees all that this thread wrote before it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.none(word, types.int64), emit


def _update(operation: str) -> Any:
    def update(typing: Any, word: Any, value: Any) -> Any:
        signature = types.int64(word, types.int64)
        return signature, lambda context, builder, _, values: builder.atomic_rmw(operation, *values, "seq_cst")

    return intrinsic(update)


add, swap = _update("add"), _update("xchg")  # both return the value before


@intrinsic
def replace(typing: Any, word: Any, expected: Any, value: Any) -> Any:
    """Write the value if the word holds what is expected, and say whether it did."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "seq_cst"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@intrinsic
def pause(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if TARGET.x86:
            call_llvm(builder, "x86.sse2.pause", ir.VoidType())

    return types.none(), emit


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of 64-bit words. It may take fewer than it is given."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [LONG] * len(arguments))
        builder.call(builder.inttoptr(values[0], function.as_pointer()), cgutils.unpack_tuple(builder, values[1]))

    return types.none(types.int64, arguments), emit


def tuple_reader(count: int) -> Any:
    """A function that reads `count` words as a tuple."""
    kind = types.UniTuple(types.int64, count)

    def read_tuple(typing: Any, words: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(builder.bitcast(values[0], context.get_value_type(kind).as_pointer()))

        return kind(words), emit

    return intrinsic(read_tuple)
