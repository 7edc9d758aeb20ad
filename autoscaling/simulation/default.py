"""Serve's default autoscaling policy, without Ray: a replica for every so many ongoing requests, after a delay."""

import math
from collections import deque
from typing import NamedTuple


class Settings(NamedTuple):
    """By the names of Serve's AutoscalingConfig, and with its defaults."""

    target_ongoing_requests: float = 2
    upscale_delay_s: float = 30
    downscale_delay_s: float = 600
    look_back_period_s: float = 30
    metrics_interval_s: float = 10
    upscaling_factor: float = 1
    downscaling_factor: float = 1
    aggregation_function: str = "mean"


class DefaultPolicy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._samples: deque[tuple[float, int]] = deque()
        self._pushed_at, self._requests = -math.inf, 0.0
        self._direction, self._since = 0, 0.0

    def record(self, now: float, requests: int) -> float:
        """Note the ongoing requests. Returns the figure that the controller has, which is pushed only now and then."""
        settings, samples = self._settings, self._samples
        samples.append((now, requests))
        if now - self._pushed_at >= settings.metrics_interval_s:
            while samples[0][0] < now - settings.look_back_period_s:
                samples.popleft()
            counts = [count for _, count in samples]
            self._requests = max(counts) if settings.aggregation_function == "max" else sum(counts) / len(counts)
            self._pushed_at = now
        return self._requests

    def decide(self, now: float, requests: float, running: int, asked: int) -> int:
        """The replicas to ask for, before the bounds."""
        settings = self._settings
        if not running:
            if requests > 0:
                return max(math.ceil(settings.upscaling_factor), asked)
            if asked:
                return asked
            desired = 0
        else:
            exact = running * (requests / (settings.target_ongoing_requests * running))
            factor = settings.upscaling_factor if exact > running else settings.downscaling_factor
            desired = math.ceil(running + factor * (exact - running))
            desired = max(0, desired - (math.ceil(exact) < running == desired))
        direction = (desired > asked) - (desired < asked)
        if direction != self._direction:
            self._direction, self._since = direction, now
        delay = settings.upscale_delay_s if direction > 0 else settings.downscale_delay_s
        if not direction or now - self._since + 1e-6 < delay:
            return asked
        self._direction = 0
        return max(desired, int(asked > 1))
