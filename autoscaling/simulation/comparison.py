"""Degas's policy beside Serve's default one: as it ships, and at the cheapest setting that is as often on target."""

import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from autoscaling.simulation.cluster import Setup, SimulatedCluster, SimulatedRun
from autoscaling.simulation.default import Settings
from autoscaling.simulation.table import Arrival

_TARGETS = sorted({round(1.12**power, 1) for power in range(-6, 56)})  # ongoing requests for each replica
# Damped and quick to let go: near where wide random searches end. Undamped, it answers a queue with every GPU allowed.
_START = Settings(
    upscale_delay_s=5, downscale_delay_s=10, metrics_interval_s=1, upscaling_factor=0.1, downscaling_factor=0.3
)
_CHOICES: list[list[dict[str, Any]]] = [
    [{"downscale_delay_s": seconds} for seconds in (0, 10, 30, 60, 120, 300, 600)],
    [{"look_back_period_s": back, "metrics_interval_s": each} for back, each in ((2, 1), (10, 1), (30, 1), (30, 10))],
    [{"upscale_delay_s": seconds} for seconds in (0, 5, 30)],
    [{"upscaling_factor": factor} for factor in (0.03, 0.1, 0.3, 1)],
    [{"downscaling_factor": factor} for factor in (0.1, 0.3, 1)],
    [{"aggregation_function": name} for name in ("mean", "max")],
]


class Comparison(NamedTuple):
    arrivals: Sequence[Arrival]
    setup: Setup
    degas: SimulatedRun
    shipped: SimulatedRun | None = None
    best: SimulatedRun | None = None  # None also if no setting was as often on target
    tried: int = 0


def compare(arrivals: Sequence[Arrival], setup: Setup, baseline: bool, progress: Callable[[str], None]) -> Comparison:
    progress(f"replaying {len(arrivals):,} requests")
    degas = replay(arrivals, setup)
    if not baseline:
        return Comparison(arrivals, setup, degas)
    progress("searching for the cheapest setting of Serve's default policy, with one replay for each that is tried")
    search = _Search(arrivals, setup, degas.late, progress)
    search.descend()
    return Comparison(arrivals, setup, degas, replay(arrivals, setup, Settings()), search.best, len(search.verdicts))


def replay(arrivals: Sequence[Arrival], setup: Setup, settings: Settings | None = None) -> SimulatedRun:
    cluster = SimulatedCluster(arrivals, setup, settings)
    cluster.play()
    return cluster.run


class _Search:
    """Changes one setting at a time, fitting the target to each change, until no change saves anything."""

    def __init__(self, arrivals: Sequence[Arrival], setup: Setup, late: int, progress: Callable[[str], None]) -> None:
        self._arrivals, self._setup, self._late, self._progress = arrivals, setup, late, progress
        self._began = monotonic()
        self.best: SimulatedRun | None = None
        self.verdicts: dict[Settings, bool] = {}

    def descend(self) -> None:
        low, high = 0, len(_TARGETS)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._too_late(_START, middle) else (middle, high)
        tried = 0
        while tried < len(self.verdicts):
            tried = len(self.verdicts)
            for choices in _CHOICES:
                for choice in choices:
                    settings = self.best and self.best.settings
                    rung = _TARGETS.index(settings.target_ongoing_requests) if settings else low
                    self._fit((settings or _START)._replace(**choice), rung)

    def _fit(self, settings: Settings, rung: int) -> None:
        """Walk to the highest target that is not too late: the higher, the cheaper."""
        late = self._too_late(settings, rung)
        step = -1 if late else 1
        while 0 <= (rung := rung + step) < len(_TARGETS) and self._too_late(settings, rung) == late:
            pass

    def _too_late(self, settings: Settings, rung: int) -> bool:
        settings = settings._replace(target_ongoing_requests=_TARGETS[rung])
        if settings not in self.verdicts:
            cluster = SimulatedCluster(self._arrivals, self._setup, settings)
            cheapest = self.best.gpu_hours if self.best else math.inf
            if cluster.play(self._late, cheapest) and cluster.run.gpu_hours < cheapest:
                self.best = cluster.run
            self.verdicts[settings] = cluster.run.late > self._late
            if not (tried := len(self.verdicts)) % 10:
                found = f"{self.best.gpu_hours:.2f} GPU-hours at best" if self.best else "none on target"
                self._progress(f"{tried} settings tried in {monotonic() - self._began:.0f} s, {found}")
        return self.verdicts[settings]
