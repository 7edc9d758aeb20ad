"""Sends a request and times its reply. It does as little as it can, since it may share its cores with the server."""

from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec
from yarl import URL

from deployments.cli.bench.workloads import HttpRequest
from deployments.config.classes import KEY_VARIABLE, first_key
from engine.errors import DegasError

_CONNECT_SECONDS = 10


class Fault(NamedTuple):
    kind: str  # faults are counted by this
    detail: str


@dataclass(slots=True)
class Exchange:
    """One request. Its times are `perf_counter`'s."""

    sent: float
    ended: float = 0.0
    chunks: list[float] = field(default_factory=list)  # when each piece of text came; a piece may be several tokens
    usage: "ReplyUsage | None" = None  # only a stream has it
    fault: Fault | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class ReplyUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens) or 0


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: ReplyUsage | None = None
    error: Any = None


class ModelCard(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None  # the same for all the names of one model


class _ModelCards(msgspec.Struct):
    data: list[ModelCard]


_read_event = msgspec.json.Decoder(_Event).decode


class BenchClient:
    """It follows no redirect and uses no proxy, so the key goes to `url` alone."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        try:
            parsed = URL(url if "://" in url else f"http://{url}")
            if parsed.scheme not in ("http", "https") or not parsed.host or parsed.user or parsed.query:
                raise ValueError
        except ValueError:
            raise DegasError(f"--url is {url!r} but must be like http://HOST:PORT") from None
        api_key = first_key(api_key)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise DegasError("the API key must be visible ASCII characters, without line breaks")
        self.url, self._timeout = str(parsed).rstrip("/").removesuffix("/v1"), timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Idle connections go before the usual five seconds of a server, which may close one as it is reused.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=self._headers,
            skip_auto_headers=["Accept-Encoding"],
            timeout=aiohttp.ClientTimeout(self._timeout, sock_connect=_CONNECT_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def models(self) -> list[ModelCard]:
        """Raises DegasError."""
        try:
            return msgspec.json.decode(await self.get("/v1/models"), type=_ModelCards).data
        except msgspec.DecodeError:
            raise DegasError(f"{self.url} does not list its models as the OpenAI API does; check --url") from None

    async def get(self, route: str) -> bytes:
        """Raises DegasError."""
        try:
            async with self._session.get(self.url + route, allow_redirects=False) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = _line(str(error)) or "it timed out"
            raise DegasError(f"no answer from {self.url} ({cause}); start the server, or check --url") from None
        if response.status in (401, 403):
            article = "another" if "Authorization" in self._headers else "an"
            raise DegasError(f"{self.url} wants {article} API key; give --api-key or {KEY_VARIABLE}")
        if response.status != 200:
            raise DegasError(f"{self.url}{route} answered {response.status}: {_message(body)}; check --url")
        return body

    async def send(self, request: HttpRequest) -> Exchange:
        body = msgspec.json.encode(request.body)
        exchange = Exchange(perf_counter())
        try:
            async with self._session.post(self.url + request.route, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    exchange.fault = Fault(f"HTTP {response.status}", _message(await response.read()))
                elif request.body.get("stream"):
                    exchange.fault = await _follow(response, exchange)
                else:
                    await response.read()
        except TimeoutError as error:
            exchange.fault = Fault("timeout", _line(str(error)) or f"the reply took over {self._timeout:g} seconds")
        except aiohttp.ClientError as error:
            exchange.fault = Fault("connection", _line(str(error)))
        except (msgspec.DecodeError, UnicodeError) as error:
            exchange.fault = Fault("malformed stream", str(error))
        exchange.ended = perf_counter()
        return exchange


async def _follow(response: aiohttp.ClientResponse, exchange: Exchange) -> Fault | None:
    rest, finished = b"", False
    async for data in response.content.iter_any():
        now = perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line.rstrip().endswith(b"[DONE]"):
                continue
            event = _read_event(line[5:])
            if event.error:
                return Fault("error in the stream", _message(line[5:]))
            exchange.usage = event.usage or exchange.usage
            for choice in event.choices or ():
                finished = finished or bool(choice.finish_reason)
                if choice.delta.content or choice.delta.reasoning or choice.delta.reasoning_content:
                    exchange.chunks.append(now)
    if not finished:
        return Fault("broken stream", "it ended without a finish_reason")
    if not exchange.usage:
        return Fault("no usage", "the server ignores stream_options.include_usage, so tokens cannot be counted")
    return None


def _message(body: bytes) -> str:
    try:
        return _line(str(msgspec.json.decode(body)["error"]["message"]))
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError):
        return _line(body.decode(errors="replace")) or "no message"


def _line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300]
