"""Compiles the kernels that a model's steps launch, for a card that is not there, and prints what each needs.

    python -m tests.engine.kernels.compiling llama-8b:bfloat16:90 moondream2:float16:80:_attend ...

A job takes one variant of each kernel that no earlier job compiled for its card. With a fourth part it takes those
whose names begin so instead. It needs a process of its own: one that has run Triton's interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from engine.kernels.triton import TritonKernels
from engine.models.forwards import FORWARDS
from engine.models.loader import Loader
from engine.models.model import Sizes
from engine.models.weights import no_weights
from engine.pipeline.programs import Programs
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


class OnlyTriton(TritonKernels):
    def linear(self, *arguments): ...  # a product of tensors without values would import torch's compiler


class ShapesDevice:
    """Tensors have shapes and alignments but no memory, and programs run at once."""

    pads = True
    kernels = OnlyTriton()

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


@cache
def variants(shape, dtype):
    """By a kernel's name, a way to compile each variant that the engine's own buckets ask for."""
    found, launch = defaultdict(dict), JITFunction.run

    def note_launch(function, *args, warmup, **kwargs):
        compile_it = partial(launch, function, *args, warmup=True, **kwargs)

        def note_variant(key, **rest):
            found[function.__name__][key] = compile_it
            return True  # and Triton compiles nothing

        triton.knobs.runtime.jit_cache_hook = note_variant
        compile_it()
        triton.knobs.runtime.jit_cache_hook = None

    spec = SHAPES[shape]
    device, limits = ShapesDevice(), Limits(256, 2048, spec.context)
    vision = spec.vision and replace(spec.vision, layers=2)
    crops = max(vision.most_crops, 8) if vision else 0
    sizes = Sizes(limits.context, limits.step_tokens, limits.rows, crops, feature_slots=300)
    loader = Loader(no_weights, device, getattr(torch, dtype))
    model = FORWARDS[spec.forward](replace(spec, layers=2, vision=vision), loader, sizes)
    triton.runtime.driver.set_active(AbsentDriver(87))  # a card that no job names, so every variant is new to it
    with patch.object(JITFunction, "run", note_launch):
        Programs(device, model, limits).launches(graphs=False)
    return {name: list(each.values()) for name, each in found.items()}


def _needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return {
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    done = set()
    for job in sys.argv[1:]:
        shape, dtype, capability, *prefix = job.split(":")
        kernels = variants(shape, dtype)
        triton.runtime.driver.set_active(AbsentDriver(int(capability)))
        print(json.dumps({"job": job, "variants": {name: len(each) for name, each in kernels.items()}}))
        for name, each in kernels.items():
            if name.startswith(*prefix) if prefix else (name, capability) not in done:
                done.add((name, capability))
                print(json.dumps({"job": job, "name": name, **_needs(each[-1]())}), flush=True)
