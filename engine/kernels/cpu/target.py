"""What the generated code needs to know about the processor that Numba compiles for."""

from dataclasses import dataclass

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Target:
    x86: bool
    converts_float16: bool  # in hardware; otherwise LLVM would call a routine that Numba may not link
    sums: int  # how many vectors of 16 floats stay in registers, with room left for the operands
    tile_rows: int


def describe(triple: str, features: str) -> Target:
    has = set(features.split(","))
    if not triple.startswith("x86_64"):  # sized for NEON: 32 registers of 4 floats
        return Target(x86=False, converts_float16=triple.startswith(("aarch64", "arm64")), sums=6, tile_rows=6)
    sums, tile_rows = (16, 8) if "+avx512f" in has else (6, 6) if "+avx" in has else (2, 2)
    return Target(x86=True, converts_float16="+f16c" in has, sums=sums, tile_rows=tile_rows)


TRIPLE, PROCESSOR, FEATURES = cpu_target.target_context.codegen().magic_tuple()
TARGET = describe(TRIPLE, FEATURES)
