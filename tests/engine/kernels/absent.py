"""Runs a model's programs, at its real sizes, for a card that is not there. Tensors have shapes but no memory."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from engine.kernels.layouts import LAYOUTS, random_matrix
from engine.kernels.triton import TritonKernels
from engine.layers.loader import Loader
from engine.layers.model import Model
from engine.layers.sizes import Sizes
from engine.layers.weights import no_weights
from engine.runner.drafter import NgramDrafter
from engine.runner.networks import DraftModel
from engine.runner.runner import Runner
from engine.scheduler.limits import Limits
from tests.engine.specs import varied


class ShapesDevice:
    """Programs run at once. Tensors are meta ones, or those of cuda in a FakeTensorMode."""

    pads = True

    def __init__(self, capability, fake=None):
        self.kernels = TritonKernels(132, divmod(capability, 10))
        self._mode, self._memory = (fake, "cuda") if fake else (nullcontext(), "meta")
        self.compute = self.transfer = self.pixels = self

    def buffer(self, shape, dtype):
        with self._mode:
            return torch.empty(shape, dtype=dtype, device=self._memory)

    def pinned(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def place(self, tensor):
        return self.buffer(tensor.shape, tensor.dtype)

    def run(self, program):
        with self._mode:
            program(self.kernels)

    def copy(self, target, source): ...

    def event(self, timed): ...

    def synchronize(self): ...


class _Following(DraftModel):
    """The runner gives it a speculator's batches."""

    mask_token = None

    def absorb(self, kernels, batch, rows, cache): ...

    def seed(self, kernels, lines, live): ...


def _weights(layout, name, shape):
    if not layout or "_proj.weight" not in name:
        return no_weights(name, shape)
    line = random_matrix(LAYOUTS[layout], 1, shape[1], torch.bfloat16)
    return line.with_lines([each.new_empty((shape[0], each.shape[1]), device="meta") for each in line.by_line])


def runner_of(spec, device, dtype, rows=256, tokens=2048, layout=None, kv_dtype=None):
    """With two layers, which launch all that more would, and with both kinds of drafter at once."""
    vision = spec.vision and replace(spec.vision, layers=2)
    sizes = Sizes(
        spec.context,
        tokens,
        max(rows, 128),
        max(vision.most_crops, 8) * vision.patches if vision else 0,
        feature_pages=13_800,
    )
    model = Model(
        varied(spec, layers=2, vision=vision), Loader(partial(_weights, layout), device, dtype, kv_dtype), sizes
    )
    limits = Limits(rows, tokens, spec.context, 15, drafter=True, history=True)
    return Runner(device, model, limits, NgramDrafter(15, 1, 16), (_Following if vision else DraftModel)(model))
