"""The processors that kernels are compiled for, by LLVM's names, and the programs that link and run their code."""

import shutil
from pathlib import Path
from typing import NamedTuple

VARIABLE = "DEGAS_TEST_PROCESSOR"
_AVX2 = "+avx,+avx2,+fma,+f16c"
_VNNI = f"{_AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni"


class Processor(NamedTuple):
    architecture: str
    features: str  # as LLVM finds them on such a host
    variant: str
    qemu: str | None = None  # the nearest that qemu has. It has neither AVX-512 nor AVX-VNNI.


PROCESSORS = {
    "cortex-a53": Processor("aarch64", "+neon", "neon", "cortex-a53"),
    "neoverse-n1": Processor("aarch64", "+neon", "neon+sdot", "neoverse-n1"),
    "neoverse-v1": Processor("aarch64", "+neon", "neon+sdot+bf16", "max"),
    "apple-m2": Processor("aarch64", "+neon", "neon+sdot"),
    "haswell": Processor("x86_64", _AVX2, "avx2", "Haswell"),
    "alderlake": Processor("x86_64", f"{_AVX2},+avxvnni", "avx2+vnni"),
    "sapphirerapids": Processor("x86_64", f"{_VNNI},+avx512bf16", "avx512+vnni"),
    "znver4": Processor("x86_64", f"{_VNNI},+avx512bf16", "avx512+vnni+bf16"),
}


def tools(processor):
    """The linker and the emulator. Either may be None."""
    qemu, own = f"qemu-{processor.architecture}", Path(__file__).parents[4] / ".tools" / "bin"
    return [
        shutil.which(name, path=own) or shutil.which(name) or shutil.which(f"{name}-static")
        for name in ("ld.lld", qemu)
    ]
