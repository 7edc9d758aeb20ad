"""One line of the table, from one run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import quantiles

from prometheus_client.parser import text_string_to_metric_families

from deployments.cli.bench.client import Exchange
from deployments.cli.bench.load import LoadRun, OfferedLoad
from deployments.cli.top.window import Window


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class DeviceTime:
    """Of all the model's replicas, by their own counters."""

    device_name: str
    simulated: bool
    bubble: float  # share of the time in which there was work
    bubble_by_cause: dict[str, float]
    idle: float  # share of all time, in which no request had reached the engine


@dataclass(frozen=True)
class Errors:
    kind: str
    count: int
    first: str


@dataclass(frozen=True)
class LoadFigures:
    """Latencies are of the requests sent in the window. Rates count the part of each request that fell in it."""

    load: OfferedLoad
    seconds: float
    requests: int  # sent in the window, and answered
    requests_per_second: float
    tokens_per_second: float | None  # generated
    cached_share: float | None  # of the prompts' tokens, if the server says
    first_token_ms: Percentiles | None
    per_token_ms: Percentiles | None  # of each reply's mean, from its first token to its last
    request_ms: Percentiles | None
    errors: list[Errors]  # those of the warm-up too
    device: DeviceTime | None


def figures(run: LoadRun, model: str) -> LoadFigures:
    seconds = run.closed - run.opened
    answered = [each for each in run.exchanges if not each.fault]
    measured = [each for each in answered if each.sent >= run.opened]
    usages = [each.usage for each in measured if each.usage]
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    tokens = [each.usage.completion_tokens * _text_within(each, run) for each in answered if each.usage]
    paces = [
        (each.chunks[-1] - each.chunks[0]) / (each.usage.completion_tokens - 1)
        for each in measured
        if each.usage and each.usage.completion_tokens > 1 and each.chunks
    ]
    faults = [each.fault for each in run.exchanges if each.fault]
    first = {fault.kind: fault.detail for fault in reversed(faults)}
    return LoadFigures(
        load=run.load,
        seconds=seconds,
        requests=len(measured),
        requests_per_second=sum(_time_within(each, run) for each in answered) / seconds,
        tokens_per_second=sum(tokens) / seconds if tokens else None,
        cached_share=sum(usage.cached_tokens for usage in usages) / prompt_tokens if prompt_tokens else None,
        first_token_ms=_percentiles([each.chunks[0] - each.sent for each in measured if each.chunks]),
        per_token_ms=_percentiles(paces),
        request_ms=_percentiles([each.ended - each.sent for each in measured]),
        errors=[Errors(kind, count, first[kind]) for kind, count in Counter(f.kind for f in faults).most_common()],
        device=_device_time(run.scrapes, model) if len(run.scrapes) == 2 else None,
    )


def _time_within(exchange: Exchange, run: LoadRun) -> float:
    overlap = min(exchange.ended, run.closed) - max(exchange.sent, run.opened)
    return max(overlap, 0) / (exchange.ended - exchange.sent)


def _text_within(exchange: Exchange, run: LoadRun) -> float:
    times = exchange.chunks or [exchange.ended]
    return sum(run.opened <= time < run.closed for time in times) / len(times)


def _percentiles(seconds: Sequence[float]) -> Percentiles | None:
    if not seconds:
        return None
    cuts = quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else [seconds[0]] * 99
    return Percentiles(*(1000 * cuts[rank - 1] for rank in (50, 90, 99)))


def _device_time(scrapes: Sequence[bytes], model: str) -> DeviceTime | None:
    window = Window()
    try:
        for at, scrape in enumerate(scrapes):
            window.add(scrape.decode(), at)
    except ValueError:  # a proxy's own page
        return None
    states = window.gained("device_seconds_total", model)
    if not (working := states["busy"] + states["bubble"]):
        return None
    about = next(
        sample.labels
        for family in text_string_to_metric_families(scrapes[-1].decode())
        for sample in family.samples
        if sample.name == "degas_engine_info" and sample.labels["model"] == model
    )
    return DeviceTime(
        device_name=about["device_name"],
        simulated=about["simulated"] == "true",
        bubble=states["bubble"] / working,
        bubble_by_cause={cause: each / working for cause, each in window.gained("bubble_seconds_total", model).items()},
        idle=states["idle"] / (working + states["idle"]),
    )
