"""Prints the variant for the processor that the environment names, then the assembly of its linear layers."""

import tests.engine.kernels.emulation.plugin  # noqa: F401

# isort: split
import torch

from engine.kernels.cpu.compiler import compiled
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.cpu.matrices import MatrixPacker
from engine.kernels.cpu.quantized import packing
from engine.kernels.cpu.tape import kind_of
from engine.kernels.operands import ints
from tests.engine.kernels.emulation.guest import code_of
from tests.engine.kernels.quantized_cases import FORMS, quantized

packing.run_now = lambda *_: None  # no weight is read, and qemu lacks some of these processors
calls = []
kernels = CpuKernels(calls.append)
plain = MatrixPacker(squeezes=False).pack(torch.ones(64, 64, dtype=torch.bfloat16))
for weight in plain, kernels.pack(quantized(FORMS["Q4_0"], 64, 64, torch.bfloat16)):
    kernels.linear(torch.ones(1, 64), weight, None, torch.empty(1, 64), ints([1]))
print(kernels.name)
for call in calls:
    module, machine = code_of(compiled(call.kernel, ("int", "int", "int", "float32", *map(kind_of, call.arguments))))
    print(machine.emit_assembly(module))
