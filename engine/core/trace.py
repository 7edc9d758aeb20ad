"""The timeline as spans, and as a file in the Trace Event format that Perfetto opens."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from engine.protocol.results import StepTimes


class Span(NamedTuple):
    track: str  # device or host
    name: str
    start: float
    seconds: float


def spans(steps: Sequence[StepTimes], phases: Iterable[tuple[float, str]]) -> list[Span]:
    """The device's and the host's spans over the time of `steps`, with the first step's start as zero."""
    zero, end, found = steps[0].start if steps else 0.0, 0.0, []
    for step in steps:
        end = step.start - zero
        forward = "forward with drafts" if step.drafts else "forward"
        if step.tokens - step.drafts > step.entries:
            forward = "forward with prefill"
        parts = [("bubble", step.gap), (forward, step.forward), ("bubble", step.held), ("sample", step.sample)]
        for name, seconds in parts:
            if seconds > 0:
                found.append(Span("device", name, end, seconds))
            end += seconds
    for (began, phase), (ended, _) in pairwise(phases):
        start, stop = max(began - zero, 0), min(ended - zero, end)
        if start < stop:
            found.append(Span("host", phase, start, stop - start))
    return found


def trace_events(timelines: Mapping[str, Sequence[Span]]) -> dict[str, Any]:
    """Each timeline is shown as a process with two threads."""
    events: list[dict[str, Any]] = []
    for pid, (title, timeline) in enumerate(timelines.items(), 1):
        tids = {"device": 2 * pid + 100, "host": 2 * pid + 101}
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        for track, tid in tids.items():
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}})
        for track, name, start, seconds in timeline:
            # Whole microseconds, so that rounding cannot make neighbours overlap.
            first, last = round(start * 1e6), round((start + seconds) * 1e6)
            if last > first:
                events.append(
                    {"ph": "X", "name": name, "pid": pid, "tid": tids[track], "ts": first, "dur": last - first}
                )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
