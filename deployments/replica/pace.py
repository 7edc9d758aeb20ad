"""A replica's bubble and speed over its last seconds, for /status."""

from collections import deque
from typing import NamedTuple

from engine.protocol.results import Stats

_READINGS = 21  # five seconds of Stats


class _Reading(NamedTuple):
    at: float
    busy: float
    bubble: float
    tokens: int


class Pace:
    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque(maxlen=_READINGS)

    def add(self, stats: Stats, tokens: int, now: float) -> None:
        """`tokens` is the total generated."""
        self._readings.append(_Reading(now, stats.device_seconds["busy"], stats.device_seconds["bubble"], tokens))

    def bubble(self) -> float | None:
        """Its share of the time in which there was work. None if there was none."""
        _, busy, bubble, _ = self._gained()
        return bubble / (busy + bubble) if busy > 0 else None

    def tokens_per_second(self) -> float:
        seconds, _, _, tokens = self._gained()
        return tokens / seconds if seconds > 0 else 0.0

    def _gained(self) -> list[float]:
        if not self._readings:
            return [0.0] * 4
        return [last - first for first, last in zip(self._readings[0], self._readings[-1], strict=True)]
