"""What the generated code needs to know about the processor that Numba compiles for."""

from dataclasses import dataclass

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Target:
    x86: bool
    converts_float16: bool  # in hardware; otherwise LLVM would call a routine that Numba may not link
    register_lanes: int  # floats in a register
    sums: int  # how many vectors of 16 floats stay in registers, with room left for the operands
    tile_rows: int


def describe(triple: str, features: str) -> Target:
    has = set(features.split(","))
    if not triple.startswith("x86_64"):  # sized for NEON, which has 32 registers
        return Target(False, triple.startswith(("aarch64", "arm64")), register_lanes=4, sums=6, tile_rows=6)
    if "+avx512f" in has:
        return Target(True, True, register_lanes=16, sums=24, tile_rows=8)
    if "+avx" in has:
        return Target(True, "+f16c" in has, register_lanes=8, sums=6, tile_rows=6)
    return Target(True, False, register_lanes=4, sums=2, tile_rows=2)


TRIPLE, PROCESSOR, FEATURES = cpu_target.target_context.codegen().magic_tuple()
TARGET = describe(TRIPLE, FEATURES)
