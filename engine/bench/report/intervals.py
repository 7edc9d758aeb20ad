"""Arithmetic on a profiler's kernels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple


class Kernel(NamedTuple):
    start: float  # seconds
    end: float
    launch: int  # the same for all the kernels of one replay of a graph
    name: str


def read_kernels(trace: Mapping[str, Any]) -> list[Kernel]:
    """From a trace in Chrome's format, in the order of their starts. Copies are not work, and are left out."""
    events = [event for event in trace["traceEvents"] if event.get("cat") == "kernel"]
    zero = min((event["ts"] for event in events), default=0)
    return sorted(
        Kernel((e["ts"] - zero) / 1e6, (e["ts"] - zero + e["dur"]) / 1e6, e["args"]["correlation"], e["name"])
        for e in events
    )


def bursts(kernels: Iterable[Kernel], pause: float) -> list[list[Kernel]]:
    """Kernels in the order of their starts, cut wherever none ran for `pause` or longer."""
    found: list[list[Kernel]] = []
    busy_until = -float("inf")
    for kernel in kernels:
        if kernel.start - busy_until >= pause:
            found.append([])
        found[-1].append(kernel)
        busy_until = max(busy_until, kernel.end)
    return found


def launches(kernels: Iterable[Kernel]) -> list[tuple[float, float]]:
    """Each launch, from its first kernel's start to its last one's end."""
    grouped = defaultdict(list)
    for kernel in kernels:
        grouped[kernel.launch].append(kernel)
    return [(min(k.start for k in group), max(k.end for k in group)) for group in grouped.values()]


def own_times(kernels: Iterable[Kernel]) -> Iterator[tuple[str, float]]:
    """Each kernel's name and seconds. One that started early only waited until the one before it had ended."""
    ended = -float("inf")
    for kernel in sorted(kernels, key=lambda kernel: kernel.end):
        yield kernel.name, kernel.end - max(kernel.start, ended)
        ended = kernel.end


def uncovered(intervals: Sequence[tuple[float, float]]) -> float:
    """The share of the time from the first start to the last end that lies in none of the intervals."""
    first = covered_until = min(intervals)[0]
    gaps = 0.0
    for start, end in sorted(intervals):
        gaps += max(start - covered_until, 0)
        covered_until = max(covered_until, end)
    return gaps / (covered_until - first)
