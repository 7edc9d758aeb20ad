"""The Triton kernels' own Python and their calls to torch, at real sizes, on tensors that have no memory."""

import sys
import weakref
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from engine.core.startup import SCRATCH_PER_LOGIT
from engine.devices.cuda import SPARE_BYTES
from tests.engine.kernels.shapes import SHAPES

pytest.importorskip("triton")
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tests.engine.kernels.absent import ShapesDevice, runner_of

needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="the CPU build cannot slice a fake CUDA tensor")


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The devices of all tensors that kernels are given. Nothing is launched."""
    devices = set()

    def note(function, *arguments, **keywords):
        devices.update(each.device.type for each in arguments if isinstance(each, torch.Tensor))

    for kind in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", note)
    return devices


@pytest.mark.parametrize(("rows", "vocab"), [(256, 128_256), (1024, 262_144)])
def test_the_largest_steps_scratch_is_within_what_the_cache_leaves(monkeypatch, rows, vocab):
    runner = runner_of(replace(SHAPES["llama-8b"], vocab=vocab), ShapesDevice(90), torch.bfloat16, rows, 8192)
    held, peaks, new_empty = {}, [], torch.Tensor.new_empty

    def counted(*arguments, **keywords):
        tensor = new_empty(*arguments, **keywords)
        if sys._getframe(1).f_globals["__name__"].startswith("engine."):  # and not torch, working out a shape
            held[id(tensor)] = tensor.nbytes
            weakref.finalize(tensor, held.pop, id(tensor))
            peaks.append(sum(held.values()))
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", counted)
    runner.warm_up()
    assert 0.8 * SCRATCH_PER_LOGIT * rows * vocab < max(peaks) < SCRATCH_PER_LOGIT * rows * vocab + SPARE_BYTES / 16


@needs_cuda_build
@pytest.mark.parametrize("shape", ["qwen2.5-7b", "moondream2", "smolvlm-256m"])
def test_no_step_reads_a_value_or_mixes_devices(launched, shape):
    device = ShapesDevice(90, FakeTensorMode())
    runner_of(SHAPES[shape], device, torch.bfloat16, rows=32, tokens=1024).warm_up()
    assert launched == {"cuda"}
    with pytest.raises(RuntimeError):  # so a read would have been seen
        device.run(lambda kernels: device.buffer((1,), torch.int32).item())
