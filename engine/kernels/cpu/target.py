"""What the generated code needs to know about the processor that Numba compiles for."""

from dataclasses import dataclass, replace
from typing import Literal

from llvmlite import binding
from numba.core.registry import cpu_target

# How four bytes are multiplied by four and added: vpdpbusd, vpmaddubsw with vpmaddwd, ARM's sdot, or plain arithmetic.
ByteDot = Literal["vnni", "pairs", "sdot", "portable"]

# Functions that LLVM compiles to these instructions only for an ARM processor that has them.
_PROBES = {
    "sdot": """
        define <4 x i32> @probe(<4 x i32> %sums, <16 x i8> %a, <16 x i8> %b) {
            %x = sext <16 x i8> %a to <16 x i32>
            %y = sext <16 x i8> %b to <16 x i32>
            %products = mul <16 x i32> %x, %y
            %result = call <4 x i32> @llvm.vector.partial.reduce.add(<4 x i32> %sums, <16 x i32> %products)
            ret <4 x i32> %result
        }""",
    "bfcvt": """
        define bfloat @probe(float %wide) {
            %result = fptrunc float %wide to bfloat
            ret bfloat %result
        }""",
}
# Where the bfloat16 dot has twice the rate of float32 multiply-adds. Intel's and Apple's have about half.
_QUICK_AT_PAIRS = ("znver", "neoverse-v1", "neoverse-v2", "cortex-a720", "oryon")


@dataclass(frozen=True)
class Target:
    x86: bool
    converts_float16: bool  # in hardware; otherwise LLVM would call a routine that Numba may not link
    register_lanes: int  # floats in a register
    vectors: int  # how many vectors of 16 floats the registers hold
    linear_panels: int  # the panels that a linear layer takes at once
    squeezes: bool = False  # whether expanding twelve-bit weights takes less time than reading the other four
    byte_dot: ByteDot = "portable"  # on x86, in registers of `register_lanes`
    bfloat16_dot: bool = False  # AVX-512's vdpbf16ps, or ARM's bfdot, if it is also the quicker way

    def holds(self, rows: int, panels: int) -> bool:
        """Whether the sums of such a tile stay in registers, beside its operands."""
        return (rows + 1) * panels < self.vectors

    def tile_rows(self, panels: int) -> int:
        """With few registers, a tile takes its panels one after another."""
        together = panels if self.holds(4, panels) else 1
        return max(rows for rows in range(1, 9) if self.holds(rows, together))


def describe(triple: str, features: str, processor: str = "") -> Target:
    has, quick = set(features.split(",")), processor.startswith(_QUICK_AT_PAIRS)
    if not triple.startswith("x86_64"):  # sized for NEON, which has 32 registers
        plain = Target(False, False, register_lanes=4, vectors=8, linear_panels=2)
        if not triple.startswith(("aarch64", "arm64")):
            return plain
        sdot, bfdot = (
            _emits(triple, processor, features, "sdot"),
            quick and _emits(triple, processor, features, "bfcvt"),
        )
        return replace(plain, converts_float16=True, byte_dot="sdot" if sdot else "portable", bfloat16_dot=bfdot)
    if "+avx512f" in has:
        wide = Target(True, True, register_lanes=16, vectors=32, linear_panels=3, squeezes=True)
        if "+avx512bw" not in has:
            return wide
        wide = replace(wide, bfloat16_dot=quick and "+avx512bf16" in has)
        return replace(wide, byte_dot="vnni" if "+avx512vnni" in has else "pairs")
    if "+avx" in has:
        dot: ByteDot = "vnni" if "+avxvnni" in has else "pairs" if "+avx2" in has else "portable"
        return Target(True, "+f16c" in has, register_lanes=8, vectors=8, linear_panels=2, byte_dot=dot)
    return Target(True, False, register_lanes=4, vectors=4, linear_panels=2)


def _emits(triple: str, processor: str, features: str, instruction: str) -> bool:
    """On ARM, LLVM lists only a few of the host's features, and takes the rest from the processor's name."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(processor, features)
    return f"\t{instruction}" in machine.emit_assembly(binding.parse_assembly(_PROBES[instruction]))


TRIPLE, PROCESSOR, FEATURES = cpu_target.target_context.codegen().magic_tuple()
TARGET = describe(TRIPLE, FEATURES, PROCESSOR)
