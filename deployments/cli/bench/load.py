"""One run: a steady load, and a window of it that is measured.

The load is up before the window opens, and stays up until every request sent by the window's end is over.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from random import Random
from time import perf_counter
from typing import Any, TypeVar

from deployments.cli.bench.client import BenchClient, Exchange
from deployments.cli.bench.workloads import HttpRequest, RequestSource, Traffic
from engine.errors import DegasError

Result = TypeVar("Result")

_PAUSE_AFTER_FAULT = 0.1  # or a stream would spin against a server that refuses at once


@dataclass(frozen=True)
class OfferedLoad:
    """One of the two."""

    concurrency: int | None = None
    rate: float | None = None  # requests a second, arriving as a Poisson process

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.concurrency else f"{self.rate:g} a second"


@dataclass(frozen=True)
class LoadRun:
    load: OfferedLoad
    opened: float
    closed: float
    exchanges: list[Exchange]  # all that were sent before the window closed
    scrapes: list[bytes]  # /metrics at the window's two ends, if asked for and given


class _Sender:
    def __init__(self, client: BenchClient, source: RequestSource) -> None:
        self.exchanges: list[Exchange] = []
        self.pending: set[asyncio.Task[Exchange]] = set()
        self._client, self._source = client, source

    def start(self, share: float = 1) -> asyncio.Task[Exchange]:
        task = asyncio.create_task(self._send(self._source.next(share)))
        self.pending.add(task)
        task.add_done_callback(self.pending.discard)
        return task

    async def stream(self, task: asyncio.Task[Exchange]) -> None:
        while True:
            if (await task).fault:
                await asyncio.sleep(_PAUSE_AFTER_FAULT)
            task = self.start()

    async def arrive(self, rate: float, chance: Random) -> None:
        due = perf_counter()
        while True:
            due += chance.expovariate(rate)  # by the schedule, so that a late request delays no other
            await asyncio.sleep(due - perf_counter())
            self.start()

    async def _send(self, request: HttpRequest) -> Exchange:
        self.exchanges.append(exchange := await self._client.send(request))
        return exchange


async def measure(
    client: BenchClient,
    traffic: Traffic,
    load: OfferedLoad,
    warm_up: float,
    seconds: float,
    *,
    scrape: bool = False,
    status: Callable[[str], None] = lambda text: None,
) -> LoadRun:
    sender = _Sender(client, RequestSource(traffic, str(load)))
    # First replies of every length, so that the streams are out of step from the start.
    streams = load.concurrency or 0
    first = [sender.start((stream + 1) / streams) for stream in range(streams)]
    sources = [asyncio.create_task(sender.stream(task)) for task in first]
    if load.rate:
        sources.append(asyncio.create_task(sender.arrive(load.rate, Random(traffic.seed))))
    try:
        status("warming up")
        await asyncio.gather(asyncio.sleep(warm_up), *first)
        scrapes = await _scrape(client) if scrape else []
        opened, before = perf_counter(), len(sender.exchanges)
        while (left := opened + seconds - perf_counter()) > 0:
            status(f"{left:.0f} s left, {len(sender.exchanges) - before:,} replies, {len(sender.pending):,} running")
            await asyncio.sleep(min(left, 1))
        closed, last = perf_counter(), list(sender.pending)
        scrapes += await _scrape(client) if scrape else []
        status("waiting for the last replies")
        await asyncio.gather(*last)
    finally:
        for task in (tasks := [*sources, *sender.pending]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return LoadRun(load, opened, closed, [each for each in sender.exchanges if each.sent < closed], scrapes)


async def _scrape(client: BenchClient) -> list[bytes]:
    try:
        return [await client.get("/metrics")]
    except DegasError:  # a proxy may hide the route
        return []


def complete(work: Coroutine[Any, Any, Result]) -> Result:
    """`asyncio.run`, on uvloop where there is one."""
    try:
        import uvloop
    except ImportError:
        return asyncio.run(work)
    return uvloop.run(work)
