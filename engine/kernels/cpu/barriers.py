"""Empty assembly, which keeps LLVM from rearranging a loop that was laid out for the registers."""

from typing import Any

from llvmlite import ir

from engine.kernels.cpu.pair_dot import joined, registers
from engine.kernels.cpu.target import TARGET


def opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, which LLVM keeps rather than derive it from another."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def fence(builder: Any) -> None:
    """No read moves above it. LLVM would read later operands early, and push sums out of the registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def pinned(builder: Any, vector: Any) -> Any:
    """The same vector, then a fence. On x86, LLVM cannot regroup a chain of sums across it either."""
    if not TARGET.x86:
        fence(builder)
        return vector
    pieces, constraints = registers(builder, vector), "=v,0,~{memory}"
    kind = ir.FunctionType(pieces[0].type, [pieces[0].type])
    return joined(builder, [builder.asm(kind, "", constraints, [each], side_effect=True) for each in pieces])
