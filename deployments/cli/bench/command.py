"""The command line of the load benchmark."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from deployments.cli.bench.workloads import WORKLOADS, Traffic
from deployments.config.classes import KEY_VARIABLE
from engine.bench.options import file_option


class _Real(click.FloatRange):
    def convert(self, value: Any, option: click.Parameter | None, context: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, option, context)):
            self.fail("nan is not a number", option, context)
        return number


def _listed(kind: click.ParamType) -> Callable[[click.Context, click.Parameter, str | None], list[Any]]:
    return lambda context, option, text: [kind(part, option, context) for part in text.split(",")] if text else []


_DAY = 86_400
_tokens = partial(click.option, type=click.IntRange(1, 10**7), metavar="N")


@click.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000", help="The server, with or without /v1.")
@click.option("--api-key", envvar=KEY_VARIABLE, help=f"The server's key. Default: {KEY_VARIABLE}.")
@click.option("--model", default="", show_default=False, help="Default: the server's only one.")
@click.option("--workload", type=click.Choice(list(WORKLOADS)), default=Traffic.workload)
@click.option(
    "--concurrency",
    callback=_listed(click.IntRange(1, 50_000)),
    metavar="N,...",
    help="Requests at once, with one line for each number. Default: 1,8,32.",
)
@click.option(
    "--rate",
    callback=_listed(_Real(0, 10_000, min_open=True)),
    metavar="R,...",
    help="Requests a second, arriving at random, instead of --concurrency.",
)
@click.option("--seconds", type=_Real(0, _DAY, min_open=True), metavar="S", default=10.0, help="Measured for a line.")
@click.option("--warm-up", type=_Real(0, _DAY), metavar="S", default=2.0, help="Least seconds of load before that.")
@_tokens("--prompt-tokens", default=Traffic.prompt_tokens, help="Random words in each prompt.")
@_tokens("--reply-tokens", default=Traffic.reply_tokens, help="Length of a reply. JSON and boxes may end sooner.")
@_tokens("--prefix-tokens", default=Traffic.prefix_tokens, help="Words that the prompts of shared-prefix share.")
@click.option("--temperature", type=_Real(0, 2), metavar="T", default=Traffic.temperature, help="0 is greedy.")
@click.option("--seed", default=Traffic.seed, help="Decides the prompts, images and arrivals.")
@click.option("--plain", is_flag=True, help="Leave out ignore_eos and cache_salt, for a server that refuses them.")
@click.option("--timeout", type=_Real(0, _DAY, min_open=True), metavar="S", default=600.0, help="Seconds for a reply.")
@file_option("--json", "json_path", help="Write the figures here.")
@file_option("--picture", help="Plot them here.")
def serve(
    url: str,
    api_key: str | None,
    concurrency: list[int],
    rate: list[float],
    seconds: float,
    warm_up: float,
    timeout: float,
    json_path: Path | None,
    picture: Path | None,
    **traffic: Any,
) -> None:
    """Load any OpenAI-compatible server, and measure its throughput, its latencies and, for Degas, the bubble."""
    if concurrency and rate:
        raise click.UsageError("give --concurrency or --rate, not both")

    from deployments.cli.bench.client import BenchClient
    from deployments.cli.bench.load import OfferedLoad, complete
    from deployments.cli.bench.report import benchmark

    loads = [OfferedLoad(rate=each) for each in rate] or [OfferedLoad(each) for each in concurrency or (1, 8, 32)]
    report = complete(benchmark(BenchClient(url, api_key, timeout), Traffic(**traffic), loads, warm_up, seconds))
    report.print()
    for path, write in [(json_path, report.write_json), (picture, report.write_picture)]:
        if path:
            write(path)
