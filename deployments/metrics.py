"""What a replica counts, and the Prometheus series that the gateway makes of all the replicas' reports."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from engine.messages import EngineInfo, Stats

OUTCOMES = ("completed", "aborted", "refused", "failed")
BOUNDS = (
    *(0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, float("inf")),
)


@dataclass
class Histogram:
    """Seconds. Plain data, unlike prometheus-client's, so it crosses to the gateway and costs a token no lock."""

    counts: list[int] = field(default_factory=lambda: [0] * len(BOUNDS))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


@dataclass
class Tally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    outcomes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    queue: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    request: Histogram = field(default_factory=Histogram)


@dataclass(frozen=True)
class Report:
    """A replica's account of itself."""

    model: str
    replica: str
    info: EngineInfo
    stats: Stats
    tally: Tally


def exposition(reports: Iterable[Report]) -> bytes:
    return generate_latest(_Reports(reports))


class _Reports(Collector):
    def __init__(self, reports: Iterable[Report]) -> None:
        self._reports = reports

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for report in sorted(self._reports, key=lambda report: (report.model, report.replica)):
            owner = {"model": report.model, "replica": report.replica}
            for family in _families(report):
                samples, family.samples = family.samples, []
                merged.setdefault(family.name, family).samples += [
                    sample._replace(labels=owner | sample.labels) for sample in samples
                ]
        return merged.values()


def _families(report: Report) -> Iterator[Metric]:
    info, stats, tally = report.info, report.stats, report.tally
    simulated = str(info.device == "simulated").lower()
    facts = {"device": info.device, "device_name": info.device_name, "kernels": info.kernels, "dtype": info.dtype}
    about = GaugeMetricFamily("degas_engine_info", "What the engine runs on. Always 1.", labels=[*facts, "simulated"])
    about.add_metric([*facts.values(), simulated], 1)
    yield about
    yield _counters("device_seconds", "The device's time, by what it was doing.", "state", stats.device_seconds)
    yield _counters("bubble_seconds", "Bubble, by the host phase that caused it.", "cause", stats.bubble_seconds)
    yield _counters("host_seconds", "The engine loop's time, by phase.", "phase", stats.host_seconds)
    yield CounterMetricFamily("degas_steps", "Steps run.", stats.steps)
    yield CounterMetricFamily("degas_eager_steps", "Steps run without a graph.", stats.eager_steps)
    yield CounterMetricFamily("degas_zombie_rows", "Rows run for a request that had ended.", stats.zombie_rows)
    yield CounterMetricFamily("degas_preemptions", "Requests set back for lack of KV pages.", stats.preemptions)
    yield GaugeMetricFamily("degas_requests_running", "Sequences that hold a row.", stats.running)
    yield GaugeMetricFamily("degas_requests_waiting", "Sequences that wait for a row.", stats.waiting)
    pages = GaugeMetricFamily("degas_kv_pages", "Pages of the KV cache.", labels=["state"])
    for state, count in stats.kv_pages.items():
        pages.add_metric([state], count)
    yield pages
    yield CounterMetricFamily("degas_prompt_tokens", "Tokens of prompts, cached or not.", tally.prompt_tokens)
    yield CounterMetricFamily("degas_cached_tokens", "Prompt tokens found in the prefix cache.", tally.cached_tokens)
    yield CounterMetricFamily("degas_generation_tokens", "Tokens generated.", tally.generation_tokens)
    yield _counters("requests", "Requests that have ended.", "outcome", tally.outcomes)
    yield _histogram("queue_seconds", "A sequence's wait for its first step.", tally.queue)
    yield _histogram("time_to_first_token_seconds", "From arrival at the replica to a first token.", tally.first_token)
    yield _histogram("time_between_tokens_seconds", "From one token of a sequence to its next.", tally.between_tokens)
    yield _histogram("request_seconds", "From arrival at the replica to a completed reply.", tally.request)


def _counters(name: str, help: str, label: str, values: dict[str, float] | dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"degas_{name}", help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histogram(name: str, help: str, histogram: Histogram) -> Metric:
    buckets = [
        (floatToGoString(bound), float(count))
        for bound, count in zip(BOUNDS, accumulate(histogram.counts), strict=True)
    ]
    return HistogramMetricFamily(f"degas_{name}", help, buckets=buckets, sum_value=histogram.total)
