"""What the host was doing, and when."""

from collections import deque
from time import perf_counter

WORK = ("receive", "plan", "launch", "commit", "masks", "send")
PHASES = (*WORK, "wait", "idle")  # waiting for a step's results, and for requests


class Phases:
    """The host is in exactly one phase at any time."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._phase, self._since = "idle", perf_counter()
        self.recent = deque([(self._since, self._phase)], maxlen=2**15)  # (when it began, phase)

    def enter(self, phase: str) -> float:
        now = perf_counter()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
        self.recent.append((now, phase))
        return now

    def totals(self) -> dict[str, float]:
        return self.seconds | {self._phase: self.seconds[self._phase] + perf_counter() - self._since}

    def charge(self, start: float, end: float, totals: dict[str, float]) -> None:
        """Add to `totals` the seconds that each phase took of a recent interval. Idle counts as receive."""
        for began, phase in reversed(self.recent):
            if began <= start:
                break
            if began < end:
                totals["receive" if phase == "idle" else phase] += end - began
                end = began
        totals["receive" if phase == "idle" else phase] += end - start
