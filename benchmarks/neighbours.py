"""What one heavy request does to the others, on a simulated B200.

    python -m benchmarks.neighbours [--only WORDS] [--json]

Beside each heavy request a stream runs, and short chats come one after another: plain ones, and ones with a schema
that the server has not seen. The heavy request's sender hangs up after a few seconds, and the others go on for one
more. It exits with 1 if the stream pauses for a second, or a short chat takes two or fails.
"""

import asyncio
import contextlib
import io
import itertools
import json
import random
import resource
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import aiohttp
import click
import msgspec
from rich.console import Console
from rich.table import Table
from yarl import URL

from benchmarks.servers import serving_degas

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and template; the step times are the profile's
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MOST_PAUSE, MOST_WAIT = 1.0, 2.0  # the goal, in seconds
GIVE_UP_SECONDS = 10
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}

Json = dict[str, Any]
Heavy = Callable[[aiohttp.ClientSession], Awaitable[str]]  # gives its outcome

_chance, _schemas = random.Random(0), itertools.count()


def ids(count: int) -> list[int]:
    return _chance.choices(range(1000, 40_000), k=count)


def sending(*bodies: Json, route: str = TEXT) -> Heavy:
    encoded = [(CHAT if "messages" in body else route, msgspec.json.encode(body)) for body in bodies]

    async def send(session: aiohttp.ClientSession) -> str:
        counts = Counter(await asyncio.gather(*(_outcome(session, *each) for each in encoded)))
        return "; ".join(f"{count} times {outcome}" if count > 1 else outcome for outcome, count in counts.items())

    return send


def matching(*patterns: str) -> Heavy:
    return sending(*({"prompt": "a", "max_tokens": 200, "structured_outputs": {"regex": each}} for each in patterns))


def idling(url: URL, count: int) -> Heavy:
    async def connect(session: aiohttp.ClientSession) -> str:
        with contextlib.ExitStack() as stack:
            for _ in range(count // 100):
                for _, writer in await asyncio.gather(
                    *(asyncio.open_connection(url.host, url.port) for _ in range(100))
                ):
                    stack.callback(writer.close)
            await asyncio.sleep(3)
        return f"{count:,} were opened"

    return connect


def cases(url: URL) -> dict[str, tuple[float, Callable[[], Heavy]]]:
    """By name: the seconds before its sender hangs up, and what makes it."""
    many = {"prompt": [f"Story {number}:" for number in range(16)], "n": 128} | ENDLESS
    scored = {"echo": True, "logprobs": 20, "max_tokens": 1}
    stops = [f" {letter}{'x' * 1000}{number}" for number, letter in zip(range(64), itertools.cycle("aeiost"))]
    tools = [{"type": "function", "function": {"name": f"f{number}", "parameters": {}}} for number in range(1024)]
    spelled = {"prompt": "1" * 1_000_000, "return_token_strs": True}
    return {
        "nothing": (1, lambda: lambda session: asyncio.sleep(0.9, "")),
        "16 prompts, n 128": (3, partial(sending, many)),
        "the same, streamed": (3, partial(sending, many | {"stream": True})),
        "regex, a?b? 40,000 times": (4, partial(matching, "[0-9]{30}x" + "a?b?" * 40_000)),
        "regex, a?b? 60,000 times": (4, partial(matching, "[0-9]{30}x" + "a?b?" * 60_000)),
        "4 regexes, slow to compile": (2, partial(matching, *("(?i)" + r"[\s\S]" * (400 + n) for n in range(4)))),
        "24 regexes, one lexer": (4, partial(matching, *[".*[aeiou].{30}!"] * 24)),
        "regex, 500 words": (3, partial(matching, r"(\w+\s?){1,500}")),
        "echo, logprobs 20, n 128": (4, lambda: sending(scored | {"prompt": ids(1500), "n": 128})),
        "the same, n 95: the limit": (30, lambda: sending(scored | {"prompt": ids(1500), "n": 95})),
        "the same, n 95, streamed": (3, lambda: sending(scored | {"prompt": ids(1500), "n": 95, "stream": True})),
        "4,100 idle connections": (10, partial(idling, url, 4100)),
        "250 prompts of 8,000 ids": (3, lambda: sending({"prompt": [ids(8000) for _ in range(250)], "max_tokens": 99})),
        "2,048 texts of 14,000 bytes": (
            6,
            lambda: sending({"prompt": [f"{n} word" * 1600 for n in range(1000, 3048)]}),
        ),
        "16 x 128 of 4,000 ids, echoed": (3, lambda: sending(many | {"prompt": [ids(4000)] * 16, "echo": True})),
        "16 x 128, 1,024 biases": (3, lambda: sending(many | {"logit_bias": dict.fromkeys(range(1000, 2024), 1)})),
        "16 x 128, 49,000 allowed ids": (3, lambda: sending(many | {"allowed_token_ids": list(range(49_000))})),
        "16 x 128, 64 stop strings": (3, partial(sending, many | {"stop": stops})),
        "16 x 128, logprobs 20": (3, partial(sending, many | {"logprobs": 20, "stop": "\0"})),
        "16 x 128, a schema": (3, lambda: sending(many | _new_schema({"type": "string"}) | {"ignore_eos": False})),
        "chat, n 128, logprobs 20, streamed": (
            3,
            partial(sending, HELLO | {"n": 128, "logprobs": True, "top_logprobs": 20, "stream": True}),
        ),
        "tokenize a million characters": (5, partial(sending, spelled, route="/tokenize")),
        "detokenize 2 million ids": (5, lambda: sending({"tokens": ids(2_000_000)}, route="/detokenize")),
        "chat, 8,192 messages, 1,024 tools": (
            3,
            partial(sending, {"messages": HELLO["messages"] * 8192, "tools": tools}),
        ),
    }


@dataclass
class Figures:
    heavy: str
    outcome: str = "hung up"
    pause: float = 0.0  # the longest, as are the next two
    plain: float = 0.0
    schema: float = 0.0
    faults: list[str] = field(default_factory=list)  # of the others

    @property
    def good(self) -> bool:
        return self.pause < MOST_PAUSE and max(self.plain, self.schema) < MOST_WAIT and not self.faults


async def measure(url: URL, name: str, seconds: float, heavy: Heavy) -> Figures:
    figures, flowing, over = Figures(name), asyncio.Event(), asyncio.Event()
    # Each request has a connection of its own, as a new client's has.
    connector, headers = aiohttp.TCPConnector(limit=0, force_close=True), {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session:
        stream = asyncio.create_task(_follow(session, figures, flowing))
        await asyncio.wait_for(flowing.wait(), 120)
        chats = asyncio.gather(*(_chat(session, figures, kind, over) for kind in ("plain", "schema")))
        with contextlib.suppress(TimeoutError):
            figures.outcome = await asyncio.wait_for(heavy(session), seconds)
        await asyncio.sleep(1)
        over.set()
        await chats
        stream.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await stream
    return figures


async def _follow(session: aiohttp.ClientSession, figures: Figures, flowing: asyncio.Event) -> None:
    body, last = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}, 0.0
    try:
        while not figures.faults:
            async with session.post(TEXT, json=body) as response:
                async for data in response.content.iter_any():
                    if b'{"error":' in data:
                        figures.faults.append(f"the stream: {data[data.index(b'error') :][:200]!r}")
                    now = perf_counter()
                    figures.pause, last = max(figures.pause, now - (last or now)), now
                    flowing.set()
            last = 0.0
    finally:
        if last:
            figures.pause = max(figures.pause, perf_counter() - last)


async def _chat(session: aiohttp.ClientSession, figures: Figures, kind: str, over: asyncio.Event) -> None:
    while not over.is_set():
        await asyncio.sleep(0.2)
        body = HELLO | {"max_tokens": 8} | (_new_schema({"type": "boolean"}) if kind == "schema" else {})
        began = perf_counter()
        try:
            outcome = await asyncio.wait_for(_outcome(session, CHAT, msgspec.json.encode(body)), GIVE_UP_SECONDS)
        except TimeoutError:
            outcome = f"no answer in {GIVE_UP_SECONDS} s"
        setattr(figures, kind, max(getattr(figures, kind), perf_counter() - began))
        if not outcome.startswith("200"):
            figures.faults.append(f"a {kind} chat: {outcome}")


def _new_schema(value: Json) -> Json:
    key = f"key{next(_schemas)}"
    return {"structured_outputs": {"json": {"type": "object", "properties": {key: value}, "required": [key]}}}


async def _outcome(session: aiohttp.ClientSession, route: str, data: bytes) -> str:
    try:
        async with session.post(route, data=io.BytesIO(data)) as response:
            if response.status != 200:
                return f"{response.status}: {_message(await response.text())}"
            size = sum([len(part) async for part in response.content.iter_any()])
    except aiohttp.ClientError as error:
        return type(error).__name__
    return f"200, {size / 1e6:.0f} MB" if size > 1e6 else "200"


def _message(error: str) -> str:
    return error.partition('"message":"')[2][:60]


@click.command(help=__doc__)
@click.option("--only", multiple=True, help="Run the cases whose names hold these words. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def main(only: tuple[str, ...], as_json: bool) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    found = []
    with serving_degas([MODEL, "--device", "simulated", "--gpu-profile", "b200"]) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # only now, or the server inherits it
        url = URL(server.url)
        asyncio.run(measure(url, "warming up", 1, lambda session: asyncio.sleep(0, "")))
        for name, (seconds, make) in cases(url).items():
            if not only or any(words in name for words in only):
                click.echo(name, err=True)
                found.append(asyncio.run(measure(url, name, seconds, make())))
    if as_json:
        click.echo(json.dumps([asdict(each) for each in found], indent=2))
    else:
        table = Table("beside", "longest pause, s", "short chat, s", "with a new schema, s", "goal", "its outcome")
        for each in found:
            times = (f"{seconds:.2f}" for seconds in (each.pause, each.plain, each.schema))
            table.add_row(
                each.heavy, *times, "met" if each.good else " ".join(["MISSED", *each.faults[:1]]), each.outcome
            )
        Console(width=180, markup=False).print(table)
    sys.exit(not all(each.good for each in found))


if __name__ == "__main__":
    main()
