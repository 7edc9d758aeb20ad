"""Sorts each second of the device into busy, bubble and idle, from the device's own events."""

from collections import deque
from itertools import cycle, takewhile
from time import perf_counter

from engine.core.phases import WORK, Phases
from engine.devices.interface import Device
from engine.protocol.results import History, StepTimes

CAUSES = (*WORK, "wait", "upload")
_RING = 4  # a gap spans two steps, and is read while a third is in flight


class Marks:
    """The events around one step, and when the host recorded the two that can follow a gap."""

    def __init__(self, device: Device) -> None:
        self.queued, self.began, self.forwarded = (device.event(timed=True) for _ in range(3))
        self.resumed, self.sampled = (device.event(timed=True) for _ in range(2))
        self.queued_at = 0.0
        self.resumed_at: float | None = None  # only if the sampler was held back


class Timeline:
    def __init__(self, device: Device, phases: Phases) -> None:
        self.bubbles = dict.fromkeys(CAUSES, 0.0)
        self.recent: deque[StepTimes] = deque(maxlen=2**12)
        self._busy = self._idle = 0.0
        self._phases = phases
        self._ring = cycle([Marks(device) for _ in range(_RING)])
        self._previous: Marks | None = None  # None after a rest: events measure short intervals only
        self._counted_until = perf_counter()
        self._resting = True

    def next_marks(self) -> Marks:
        marks = next(self._ring)
        marks.resumed_at = None
        return marks

    def rest(self) -> None:
        """No request is ready and no step in flight. The device is idle from its last step's end."""
        self._resting, self._previous = True, None

    def wake(self) -> None:
        """A request is ready."""
        self._count_rest()
        self._resting = False

    def record(self, marks: Marks, entries: int, tokens: int) -> None:
        """Count a step that is being committed. Its events are complete, so nothing here waits."""
        if self._previous:
            gap = marks.queued.seconds_since(self._previous.sampled)
        else:
            gap = marks.queued_at - self._counted_until
        self._blame(gap, marks.queued_at)
        upload = marks.began.seconds_since(marks.queued)
        self.bubbles["upload"] += upload
        gap += upload
        forward = marks.forwarded.seconds_since(marks.began)
        if marks.resumed_at is None:
            held, sample = 0.0, marks.sampled.seconds_since(marks.forwarded)
        else:
            held, sample = marks.resumed.seconds_since(marks.forwarded), marks.sampled.seconds_since(marks.resumed)
            self._blame(held, marks.resumed_at)
        self.recent.append(StepTimes(self._counted_until, gap, forward, held, sample, entries, tokens))
        self._busy += forward + sample
        self._counted_until += gap + forward + held + sample
        self._previous = marks

    def totals(self) -> dict[str, float]:
        self._count_rest()
        return {"busy": self._busy, "bubble": sum(self.bubbles.values()), "idle": self._idle}

    def history(self, seconds: float) -> History:
        """The last `seconds` up to the latest step, as far as they are remembered."""
        since = self.recent[-1].start - seconds if self.recent else perf_counter()
        steps = list(takewhile(lambda step: step.start >= since, reversed(self.recent)))
        phases = list(takewhile(lambda phase: phase[0] >= since, reversed(self._phases.recent)))
        return History(steps[::-1], phases[::-1])

    def _count_rest(self) -> None:
        if self._resting:
            now = perf_counter()
            self._idle += max(now - self._counted_until, 0)
            self._counted_until = now

    def _blame(self, gap: float, queued_at: float) -> None:
        """A device that waits starts as soon as work is queued, so the gap is the host's time just before that."""
        if gap > 0:
            for phase, seconds in self._phases.split(queued_at - gap, queued_at):
                self.bubbles["receive" if phase == "idle" else phase] += seconds
