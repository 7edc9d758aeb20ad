"""Time to first token with Degas's router and with Serve's default, on one Ray cluster of simulated RTX 3090s.

    python benchmarks/routing.py [--replicas 3] [--seconds 20] [--json]

The model is deployed twice, alike but for the router, and both copies get the same requests on the same schedule.
"""

import asyncio
import contextlib
import json
import math
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from deployments.cli.bench.client import BenchClient, ReplyUsage
from deployments.cli.bench.workloads import streamed_chat, words
from deployments.cluster.local import environment, ports, session
from deployments.config.classes import ModelConfig, ServerConfig
from engine.config import EngineConfig
from engine.errors import DegasError
from engine.models.families import locate_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and template; the step times are the profile's
ROUTERS = ("degas", "default")
KV_TOKENS = 97_000  # what Moondream 2, whose step times these are, leaves on the card
CHATS_PER_REPLICA, LONGEST_CHAT, WARM_UP_SECONDS = 16, 7000, 7.0

# The cluster's first process, as `degas serve` runs it, but the second model keeps Serve's own router.
HEAD = """
from unittest.mock import patch
from ray.serve.config import RequestRouterConfig
from deployments.cluster.local import head
from deployments.ray_compat.router import router_config
routers = [router_config({replicas}), RequestRouterConfig()]
with patch("deployments.cluster.application.router_config", side_effect=routers):
    head.main()
"""


class Turn(NamedTuple):
    at: float  # below 0 during the warm-up, which is not measured
    messages: list[dict[str, str]]
    max_tokens: int


def chats(replicas: int, seconds: float, chance: random.Random) -> list[Turn]:
    """Users in the middle of conversations. A message has 10 to 2,000 tokens, and a full conversation begins anew."""
    turns = []
    for _ in range(CHATS_PER_REPLICA * replicas):
        at, age, length = chance.uniform(-WARM_UP_SECONDS, -2), chance.uniform(0, LONGEST_CHAT), 0
        messages: list[dict[str, str]] = []
        while at < seconds:
            said, replied = max(10, min(2000, round(chance.lognormvariate(math.log(200), 1)))), chance.randint(10, 80)
            if length + said + replied > LONGEST_CHAT:
                messages, length, age = [], 0, 0
            messages = [*messages, _message("user", said, chance)]
            length += said + replied + 10  # and the template's
            if length >= age:
                turns.append(Turn(at, messages, replied))
                at += chance.uniform(2, 6)
            messages = [*messages, _message("assistant", replied, chance)]
    return turns


def short(replicas: int, seconds: float, chance: random.Random) -> list[Turn]:
    times = [chance.uniform(-1, seconds / 2) for _ in range(round(8 * replicas * (seconds / 2 + 1)))]
    return [Turn(at, [_message("user", 32, chance)], 16) for at in times]


def _message(role: str, tokens: int, chance: random.Random) -> dict[str, str]:
    return {"role": role, "content": words(tokens, chance)}


async def play(client: BenchClient, router: str, turns: list[Turn]) -> dict[str, float]:
    zero = time.perf_counter() - min(turn.at for turn in turns)

    async def send(turn: Turn) -> tuple[float, ReplyUsage]:
        await asyncio.sleep(zero + turn.at - time.perf_counter())
        exchange = await client.send(streamed_chat(turn.messages, turn.max_tokens, model=router, ignore_eos=True))
        if exchange.fault:
            raise click.ClickException(f"a request failed: {exchange.fault.detail}")
        assert exchange.usage
        return exchange.chunks[0] - exchange.sent, exchange.usage

    answers = [each for turn, each in zip(turns, await asyncio.gather(*map(send, turns)), strict=True) if turn.at >= 0]
    seconds, usages = sorted(first for first, _ in answers), [usage for _, usage in answers]
    return {
        "requests": len(seconds),
        "p50_ms": round(1000 * seconds[len(seconds) // 2], 1),
        "p95_ms": round(1000 * seconds[len(seconds) * 95 // 100], 1),
        "cached_share": round(
            sum(each.cached_tokens for each in usages) / sum(each.prompt_tokens for each in usages), 3
        ),
    }


async def measure(port: int, replicas: int, seconds: float, seed: int) -> dict[str, Any]:
    async with BenchClient(f"127.0.0.1:{port}") as client:
        await _until_up(client, len(ROUTERS) * replicas)
        results = {}
        for workload in (chats, short):
            turns = workload(replicas, seconds, random.Random(seed))
            results[workload.__name__] = {router: await play(client, router, turns) for router in ROUTERS}
        return results


async def _until_up(client: BenchClient, engines: int) -> None:
    for _ in range(300):
        with contextlib.suppress(DegasError):
            if (await client.get("/metrics")).count(b"\ndegas_engine_info{") == engines:
                return
        await asyncio.sleep(1)
    raise click.ClickException("the cluster did not come up in five minutes")


@contextlib.contextmanager
def cluster(replicas: int) -> Iterator[int]:
    engine = EngineConfig(str(locate_model(MODEL, weights=False)), device="simulated", kv_cache_tokens=KV_TOKENS)
    models = tuple(ModelConfig(engine, served_model_name=router, replicas=replicas) for router in ROUTERS)
    (port,) = ports.free_ports(1)
    session.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="degas-", dir="/tmp") as folder:
        head = subprocess.Popen(
            [sys.executable, "-P", "-c", HEAD.format(replicas=replicas)],
            cwd=folder,
            env=environment.for_cluster(Path(folder), "127.0.0.1"),
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            start_new_session=True,
        )
        try:
            assert head.stdin
            pickle.dump(ServerConfig(models, port=port), head.stdin)
            head.stdin.flush()
            yield port
        finally:
            session.end(head.pid)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--replicas", type=click.IntRange(min=2), default=3, help="For each router.")
@click.option("--seconds", type=click.FloatRange(min=5), default=20.0, help="Of chats; short requests get half.")
@click.option("--seed", default=0)
@click.option("--json", "as_json", is_flag=True)
def main(replicas: int, seconds: float, seed: int, as_json: bool) -> None:
    with cluster(replicas) as port:
        results = asyncio.run(measure(port, replicas, seconds, seed))
    if as_json:
        click.echo(json.dumps({"simulated": True, "replicas": replicas} | results, indent=2))
        return
    click.echo(f"Time to first token through HTTP, on {replicas} simulated RTX 3090s for each router")
    click.echo(f"{'workload':<10}{'router':<9}{'requests':>9}{'p50 ms':>9}{'p95 ms':>9}{'cached':>8}")
    for workload, routers in results.items():
        for router, each in routers.items():
            figures = f"{each['requests']:>9}{each['p50_ms']:>9}{each['p95_ms']:>9}{each['cached_share']:>8.0%}"
            click.echo(f"{workload:<10}{router:<9}{figures}")
        click.echo(
            f"{workload}: p95 is {routers['degas']['p95_ms'] / routers['default']['p95_ms']:.2f} of the default's"
        )


if __name__ == "__main__":
    main()
