"""What the serving layers cost: `degas serve` on simulated cards, through HTTP and beside its bare engine.

\b
    python -m benchmarks.stack

The cards' times are simulated. All the host's work is real, and the client's shares the same cores.
"""

import asyncio
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter
from typing import Any

import click

from benchmarks.servers import Server, serving_degas
from deployments.cli.bench.client import BenchClient, ReplyUsage
from deployments.cli.bench.figures import LoadFigures, figures
from deployments.cli.bench.load import LoadRun, OfferedLoad, complete, measure
from deployments.cli.bench.report import main_causes
from deployments.cli.bench.workloads import RequestSource, Traffic
from engine.bench.options import file_option
from engine.bench.run import frozen_heap
from engine.config import EngineConfig
from engine.core.engine import EngineCore
from engine.core.startup import start
from engine.errors import DegasError
from engine.models.families import locate_model
from engine.models.moondream import config as moondream
from engine.protocol.request import Request, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # on a simulated card, only for its tokenizer and template
PROFILES, STREAMS = ("rtx3090", "b200"), (1, 8, 32)
KINDS = {"chat": "text", "json": "text", "detect": "vision"}  # the model that each workload needs
PARTS = ("bubble", "layers", "launch")
WARM_UP_SECONDS, ROUNDS, LATER_REQUESTS = 1.0, 3, 20

_OF_THE_BUBBLE = "For the bubble. May be repeated."
_request_ids = itertools.count()


@contextmanager
def simulated_server(text: Path, names: set[str]) -> Iterator[Server]:
    """Each of `names` is a kind of model and a card, as in text-b200."""
    with tempfile.TemporaryDirectory() as name:
        # Moondream 2's config states no size, and a simulated card reads no weights. Any tokenizer will do.
        (vision := Path(name, "vision")).mkdir()
        config = {"architectures": ["HfMoondream"], "model_type": moondream.MODEL_TYPE}
        (vision / "config.json").write_text(json.dumps(config))
        shutil.copy(text / "tokenizer.json", vision)
        models = [
            {"model": str(folder), "served_model_name": f"{kind}-{card}", "device": "simulated", "gpu_profile": card}
            for card in PROFILES
            for kind, folder in (("text", text), ("vision", vision))
            if f"{kind}-{card}" in names
        ]
        (file := Path(name, "degas.yaml")).write_text(json.dumps({"models": models}))
        with serving_degas(["--config", file]) as server:
            yield server


def through_http(server: Server, traffic: Traffic, streams: int, seconds: float) -> tuple[LoadFigures, LoadRun]:
    async def load() -> LoadRun:
        async with BenchClient(server.url) as client:
            return await measure(client, traffic, OfferedLoad(streams), WARM_UP_SECONDS, seconds, scrape=True)

    found = figures(run := complete(load()), traffic.model)
    if found.errors:
        raise DegasError(f"{found.errors[0].count} requests to {traffic.model} failed: {found.errors[0].first}")
    return found, run


def cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.family())


def bubbles(
    server: Server, cards: Sequence[str], workloads: Sequence[str], streams: Sequence[int], seconds: float
) -> list[dict[str, Any]]:
    click.echo(
        f"{'card':9}{'workload':9}{'streams':>7}{'requests/s':>12}{'tokens/s':>10}{'cores':>7}{'idle':>7}{'bubble':>8}"
    )
    lines = []
    for card, workload, (turn, count) in itertools.product(cards, workloads, enumerate(streams)):
        kind = KINDS[workload]
        if workload == "json" and not turn:  # llguidance builds a lexer as it is first used
            through_http(server, Traffic(f"{kind}-{card}", workload, seed=1), STREAMS[-1], seconds)
        began, used = perf_counter(), cpu_seconds(server)
        found, _ = through_http(server, Traffic(f"{kind}-{card}", workload), count, seconds)
        cores = (cpu_seconds(server) - used) / (perf_counter() - began)
        if not (device := found.device):
            raise DegasError(f"{kind}-{card} reported no step in {seconds:g} seconds; raise --seconds")
        tokens = "-" if found.tokens_per_second is None else f"{found.tokens_per_second:,.0f}"
        click.echo(
            f"{card:9}{workload:9}{count:7}{found.requests_per_second:12.1f}{tokens:>10}{cores:7.2f}"
            f"{device.idle:7.1%}{device.bubble:8.2%}   {main_causes(device)}"
        )
        lines.append({"card": card, "workload": workload, "server_cores": cores} | asdict(found))
    return lines


@dataclass(frozen=True)
class Pace:
    tokens_per_second: float
    first_token_ms: float  # the median


def bare(core: EngineCore, usage: ReplyUsage, streams: int, seconds: float) -> Pace:
    """The engine in this process, under the same load: requests that are as long and as much cached as `usage` says."""
    chance, vocab, sent = Random(0), range(core.info.vocab), dict[int, float]()
    prefix, running = chance.choices(vocab, k=usage.cached_tokens), set()

    def send(share: float = 1) -> None:
        id = next(_request_ids)
        prompt = prefix + Random(id).choices(vocab, k=usage.prompt_tokens - len(prefix))
        length = max(1, round(share * usage.completion_tokens))
        params = SamplingParams(max_tokens=length, temperature=Traffic.temperature, ignore_eos=True)
        sent[id] = perf_counter()
        running.add(id)
        core.add(Request(id, prompt, params))

    def run(seconds: float) -> Pace:
        began, tokens, waits = perf_counter(), 0, []
        while perf_counter() < began + seconds:
            if results := core.tick():
                tokens += len(results.tokens)
                waits += [perf_counter() - sent.pop(id) for id in results.requests if id in sent]
                for finish in results.finishes:
                    running.remove(finish.request)
                    send()
        return Pace(tokens / (perf_counter() - began), 1000 * median(waits))

    for stream in range(streams):
        send((stream + 1) / streams)
    run(2 * WARM_UP_SECONDS)
    pace = run(seconds)
    for id in running:
        core.abort(id)
    while core.has_work:
        core.tick()
    return pace


def layers(server: Server, text: Path, seconds: float) -> dict[str, Any]:
    traffic = Traffic("text-rtx3090")

    def pair(core: EngineCore, traffic: Traffic, streams: int) -> dict[str, Pace]:
        found, run = through_http(server, traffic, streams, seconds)
        usage = run.exchanges[-1].usage
        assert usage and found.tokens_per_second and found.first_token_ms
        served = Pace(found.tokens_per_second, found.first_token_ms.p50)
        return {"served": served, "bare": bare(core, usage, streams, seconds)}

    with closing(start(EngineConfig(str(text), device="simulated", gpu_profile="rtx3090"))) as core, frozen_heap():
        many = [pair(core, replace(traffic, seed=seed), STREAMS[-1]) for seed in range(ROUNDS)]
        one = [pair(core, replace(traffic, seed=seed, reply_tokens=8), 1) for seed in range(ROUNDS)]
    ratios = [each["served"].tokens_per_second / each["bare"].tokens_per_second for each in many]
    added = [each["served"].first_token_ms - each["bare"].first_token_ms for each in one]
    rate = median(each["bare"].tokens_per_second for each in many)
    first = median(each["bare"].first_token_ms for each in one)
    click.echo(f"rtx3090, {STREAMS[-1]} streams: {_spread(ratios, 3)} of the bare engine's {rate:,.0f} tokens a second")
    click.echo(f"rtx3090, one stream: {_spread(added, 1)} ms on top of the bare engine's first token at {first:.1f} ms")
    rounds = [{name: asdict(pace) for name, pace in each.items()} for each in many + one]
    return {"throughput_ratio": median(ratios), "added_first_token_ms": median(added), "rounds": rounds}


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def launch() -> dict[str, float]:
    """On the CPU, with real weights. No prompt is found in the cache, so the first is like the others."""

    async def first_tokens(server: Server) -> list[tuple[float, float]]:
        times = []
        async with BenchClient(server.url) as client:
            for number in range(1 + LATER_REQUESTS):
                exchange = await client.send(RequestSource(Traffic("text", reply_tokens=4), str(number)).next())
                if exchange.fault:
                    raise DegasError(f"a request failed: {exchange.fault.detail}")
                times.append((exchange.sent, exchange.chunks[0]))
                await asyncio.sleep(0.05)
        return times

    folder, launched = locate_model(MODEL, weights=True), perf_counter()
    with serving_degas([folder, "--device", "cpu", "--served-model-name", "text"]) as server:
        times = complete(first_tokens(server))
    first, *later = (1000 * (came - sent) for sent, came in times)
    seconds, usual = times[0][1] - launched, median(later)
    click.echo(
        f"CPU: {seconds:.1f} s from launch to a first token, which took {first:.0f} ms; the usual is {usual:.0f} ms"
    )
    return {"seconds": seconds, "first_request_ms": first, "usual_request_ms": usual}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--only", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, help="May be repeated.")
@click.option("--card", "cards", type=click.Choice(PROFILES), multiple=True, default=PROFILES, help=_OF_THE_BUBBLE)
@click.option("--workload", "workloads", type=click.Choice(KINDS), multiple=True, default=[*KINDS], help=_OF_THE_BUBBLE)
@click.option("--streams", type=click.IntRange(1), multiple=True, default=STREAMS, help=_OF_THE_BUBBLE)
@click.option("--seconds", type=click.FloatRange(2), default=4.0, help="Of each measurement.")
@file_option("--json", "json_path", help="Write the figures here.")
def main(
    parts: Sequence[str],
    cards: Sequence[str],
    workloads: Sequence[str],
    streams: Sequence[int],
    seconds: float,
    json_path: Path | None,
) -> None:
    found: dict[str, Any] = {}
    try:
        if {"bubble", "layers"} & set(parts):
            text = locate_model(MODEL, weights=False)
            click.echo("starting a server of simulated cards", err=True)
            names = {f"{KINDS[each]}-{card}" for each in workloads for card in cards if "bubble" in parts}
            with simulated_server(text, names | {"text-rtx3090"} if "layers" in parts else names) as server:
                if "bubble" in parts:
                    found["simulated_bubble"] = bubbles(server, cards, workloads, streams, seconds)
                if "layers" in parts:
                    found["simulated_layers"] = layers(server, text, seconds)
        if "launch" in parts:
            found["launch"] = launch()
    except DegasError as error:
        raise click.ClickException(str(error)) from None
    if json_path:
        json_path.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.stack")
