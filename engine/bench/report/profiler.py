"""The engine's own bubble figure, beside what torch.profiler saw of the same steps."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.profiler import ProfilerActivity, profile

from engine.bench.figures import period
from engine.bench.report.document import Say
from engine.bench.report.intervals import Kernel, bursts, launches, own_times, read_kernels, uncovered
from engine.bench.report.models import started
from engine.bench.report.scales import Scale
from engine.core.engine import EngineCore
from engine.devices.interface import Device
from engine.errors import DegasError
from engine.protocol.request import Request, SamplingParams
from engine.protocol.results import StepTimes

_DEPTHS = {"blocking": 1, "pipelined": 2}
_PAUSE = 0.5  # seconds between replies, by which the profiler's kernels are told apart
_TOLERANCE = 0.01  # of the device's time
_LAUNCH_SECONDS = 1e-5  # allowed from a graph's turn to its first kernel: busy to events, and idle to the profiler
_LISTED_KERNELS = 16


def compare(device: Device, scale: Scale, say: Say) -> None:
    if device.kind != "cuda":
        say(f"This has no meaning on the {device.kind} device, whose kernels torch.profiler cannot see.")
        return
    with started(device, scale.moondream, say) as core:
        unprofiled = [_reply(core, depth, scale.reply_tokens) for depth in _DEPTHS.values()]
        # One session for all: a process's second may see no kernels.
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as session:
            _reply(core, 2, 4)  # the first replay of each graph is slow under the profiler
            profiled = []
            for depth in _DEPTHS.values():
                time.sleep(_PAUSE)
                profiled.append(_reply(core, depth, scale.reply_tokens))
    with TemporaryDirectory() as folder:
        session.export_chrome_trace(path := f"{folder}/trace.json")
        kernels = read_kernels(json.loads(Path(path).read_bytes()))
    seen = bursts(kernels, 0.9 * _PAUSE)[-len(_DEPTHS) :]
    if len(seen) < len(_DEPTHS):
        raise DegasError(f"torch.profiler saw {len(kernels)} kernels, too few for two replies; can it load CUPTI?")

    for name, alone, steps, burst in zip(_DEPTHS, unprofiled, profiled, seen, strict=True):
        between_graphs = uncovered(launches(burst))
        say(
            {
                "loop": name,
                "our ms": 1000 * _seconds(steps),
                "profiler's ms": 1000 * (burst[-1].end - burst[0].start),
                "our bubble %": 100 * _bubble(steps),
                "profiler: no graph running %": 100 * between_graphs,
                "profiler: no kernel running %": 100 * uncovered([(kernel.start, kernel.end) for kernel in burst]),
                "our bubble without the profiler %": 100 * _bubble(alone),
            }
        )
    say(
        "One reply at Moondream 2's shapes. Our bubble should equal the time with no graph running; gaps within a "
        "graph count as busy. So does a wait for a launch that has begun, and the profiler makes launches slow, so "
        "only the pipelined line is checked. Its kernels, by the time from the end of the one before to their own:"
    )
    _list(seen[-1], len(profiled[-1]), say)
    unseen = between_graphs - _bubble(profiled[-1])
    latency = _LAUNCH_SECONDS * len(launches(seen[-1])) / _seconds(profiled[-1])
    if not -_TOLERANCE <= unseen <= _TOLERANCE + latency:
        raise DegasError(
            f"the two pipelined figures are {abs(unseen):.1%} apart, and should be within {_TOLERANCE:.0%}, "
            f"or {latency:.1%} more for the graphs' launches"
        )


def _reply(core: EngineCore, depth: int, tokens: int) -> list[StepTimes]:
    core.loop.depth = depth
    core.timeline.recent.clear()
    params = SamplingParams(max_tokens=tokens, temperature=0.7, top_p=0.9, seed=0, ignore_eos=True)
    core.add(Request(0, [1], params))
    while core.has_work:
        core.tick()
    first, *rest = core.timeline.recent
    return [first._replace(gap=0.0), *rest]  # the profiler's time begins at the first kernel


def _seconds(steps: Sequence[StepTimes]) -> float:
    return sum(map(period, steps))


def _bubble(steps: Sequence[StepTimes]) -> float:
    return sum(step.gap + step.held for step in steps) / _seconds(steps)


def _list(kernels: Sequence[Kernel], steps: int, say: Say) -> None:
    times = defaultdict(list)
    for name, seconds in own_times(kernels):
        times[name].append(seconds)
    for name in sorted(times, key=lambda name: -sum(times[name]))[:_LISTED_KERNELS]:
        say(
            {
                "kernel": name[:60],
                "launches a step": len(times[name]) / steps,
                "µs a step": 1e6 * sum(times[name]) / steps,
            }
        )
