"""What the generated code needs to know about the processor that Numba compiles for."""

from dataclasses import dataclass

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Target:
    x86: bool
    converts_float16: bool  # in hardware; otherwise LLVM would call a routine that Numba may not link
    register_lanes: int  # floats in a register
    vectors: int  # how many vectors of 16 floats the registers hold
    linear_panels: int  # the panels that a linear layer takes at once
    squeezes: bool = False  # whether expanding twelve-bit weights takes less time than reading the other four

    def holds(self, rows: int, panels: int) -> bool:
        """Whether the sums of such a tile stay in registers, beside its operands."""
        return (rows + 1) * panels < self.vectors

    def tile_rows(self, panels: int) -> int:
        """With few registers, a tile takes its panels one after another."""
        together = panels if self.holds(4, panels) else 1
        return max(rows for rows in range(1, 9) if self.holds(rows, together))


def describe(triple: str, features: str) -> Target:
    has = set(features.split(","))
    if not triple.startswith("x86_64"):  # sized for NEON, which has 32 registers
        return Target(False, triple.startswith(("aarch64", "arm64")), register_lanes=4, vectors=8, linear_panels=2)
    if "+avx512f" in has:
        return Target(True, True, register_lanes=16, vectors=32, linear_panels=3, squeezes=True)
    if "+avx" in has:
        return Target(True, "+f16c" in has, register_lanes=8, vectors=8, linear_panels=2)
    return Target(True, False, register_lanes=4, vectors=4, linear_panels=2)


TRIPLE, PROCESSOR, FEATURES = cpu_target.target_context.codegen().magic_tuple()
TARGET = describe(TRIPLE, FEATURES)
