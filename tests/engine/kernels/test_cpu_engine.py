"""The CPU kernels as a whole: a tiny model in the real loop, on teams of several sizes."""

import time
from contextlib import closing
from functools import partial

import pytest
import torch

from engine.devices.cpu import CpuDevice
from engine.kernels.cpu import kernels
from engine.kernels.operands import ints
from engine.protocol.request import Request, SamplingParams
from tests.counts import usually
from tests.engine.scenarios import Arrival, assert_same, play, scenario, tiny_core, undisturbed


def replies(arrivals, reference=False, **settings):
    with closing(tiny_core(CpuDevice(reference), **settings)) as core:
        return play(core, arrivals)


@pytest.mark.parametrize("seed", usually([0, 3], full=range(4)))
def test_replies_equal_those_of_the_reference_kernels(seed):
    traffic = scenario(seed)
    tuned = replies(traffic.arrivals, enforce_eager=seed == 3, **traffic.settings)
    assert_same(tuned, replies(undisturbed(traffic.arrivals), reference=True))


@pytest.fixture
def dtype(request, monkeypatch):
    """When rounded, the activations go through the bfloat16 dot. Where that is not taken, it is spelled out."""
    name, _, rounded = request.param.partition(" ")
    monkeypatch.setattr(kernels, "MatrixPacker", partial(kernels.MatrixPacker, rounds=bool(rounded)))
    return name


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 0.03), ("bfloat16 rounded", 0.03), ("float16", 0.005)], indirect=["dtype"]
)
def test_logprobs_in_16_bits_are_near_those_of_float32(dtype, tolerance):
    arrivals = [Arrival(0, Request(0, list(range(30, 120)), SamplingParams(max_tokens=1, prompt_logprobs=True)))]
    got, wanted = (
        [each.logprob for each in replies(arrivals, **settings)[0].prompt_logprobs]
        for settings in ({"dtype": dtype}, {"reference": True})
    )
    assert len(got) == 89 and got == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bfloat16 rounded"], indirect=True)
def test_results_are_the_same_bits_for_any_threads_and_batches(monkeypatch, dtype):
    params = [SamplingParams(max_tokens=25, ignore_eos=True, seed=seed, top_p=0.9, logprobs=2) for seed in range(7)]
    arrivals = [Arrival(id, Request(id, list(range(id, 11 * id + 1)), each)) for id, each in enumerate(params)]
    results = []
    for threads, rows, step_tokens in (1, 1, 128), (2, 8, 128), (7, 5, 13):
        monkeypatch.setenv("DEGAS_CPU_THREADS", str(threads))
        results.append(replies(arrivals, dtype=dtype, max_num_seqs=rows, max_num_batched_tokens=step_tokens))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_every_task_runs_once_and_in_turn(monkeypatch, threads):
    """Each call reads lines that other tasks wrote, so a task that is lost, repeated or early changes the sums."""
    monkeypatch.setenv("DEGAS_CPU_THREADS", str(threads))
    counts, ones, swapped, out = torch.zeros(9, 8192), torch.ones(9, 8192), torch.zeros(9, 8192), torch.empty(9, 8192)
    live, weight, rotation = ints([0]), torch.ones(8192), ints([0] * 9)

    def program(kernels):
        for _ in range(10):
            kernels.rms_norm(counts, ones, weight, 1.0, out, live)
            kernels.gather(counts, rotation, swapped, live)
            kernels.gather(swapped, rotation, counts, live)

    with closing(CpuDevice(reference=False)) as device:
        (graph,) = device.capture([program])
        for replay in range(150):
            lines = replay % 10
            live[0], rotation[:lines] = lines, torch.arange(lines).roll(1)
            counts[:] = wanted = torch.arange(9.0)[:, None] * 100
            wanted[:lines] = wanted[:lines].roll(20, 0) + 10
            if replay % 7 == 0:
                time.sleep(0.005)  # lets the team fall asleep
            graph.replay()
            device.synchronize()
            assert (counts == wanted).all()
