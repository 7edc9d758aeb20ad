"""Compiles every kernel that a model's steps launch, for a card that is not there, and prints what each needs.

    python -m tests.engine.kernels.compiling llama-8b:bfloat16:90 moondream2:float16:80:_attend ...

A fourth part keeps only the kernels whose names begin so.
It needs a process of its own: one that has run Triton's interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from engine.kernels.triton import TritonKernels
from engine.models.loader import Loader
from engine.models.model import Sizes
from engine.models.weights import no_weights
from engine.pipeline.programs import Programs
from engine.pipeline.startup import FORWARDS
from engine.scheduler.scheduler import Limits
from tests.engine.kernels.shapes import SHAPES


class AbsentDriver:
    def __init__(self, capability):
        self._capability = capability

    def get_current_device(self):
        return self._capability  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)


class ShapesDevice:
    """Tensors have shapes and alignments but no memory, and programs run at once."""

    pads = True
    kernels = TritonKernels()

    def __init__(self):
        self.compute = self.transfer = self.pixels = self

    def buffer(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def pinned(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def place(self, tensor):
        return tensor.to("meta")

    def run(self, program):
        program(self.kernels)

    def copy(self, target, source): ...

    def event(self, timed): ...

    def synchronize(self): ...


def compile_model(spec, dtype, capability, prefix=""):
    """Every variant that the engine's own buckets ask for."""
    compiled, launch = {}, JITFunction.run

    def only_compile(function, *args, warmup, **kwargs):
        if function.__name__.startswith(prefix):
            kernel = launch(function, *args, warmup=True, **kwargs)
            compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentDriver(capability))
    JITFunction.run = only_compile
    try:
        device, limits = ShapesDevice(), Limits(256, 2048, spec.context)
        vision = spec.vision and replace(spec.vision, layers=2)
        crops = max(vision.most_crops, 8) if vision else 0
        sizes = Sizes(limits.context, limits.step_tokens, limits.rows, crops, feature_slots=300)
        model = FORWARDS[spec.forward](replace(spec, layers=2, vision=vision), Loader(no_weights, device, dtype), sizes)
        Programs(device, model, limits).launches(graphs=False)
    finally:
        JITFunction.run = launch
    return [_needs(kernel) for kernel in compiled.values()]


def _needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    for job in sys.argv[1:]:
        shape, dtype, capability, *prefix = job.split(":")
        for needs in compile_model(SHAPES[shape], getattr(torch, dtype), int(capability), *prefix):
            print(json.dumps({"job": job, **needs}), flush=True)
