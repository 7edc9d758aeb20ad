"""Server-sent events. The replica's messages are taken as they come, however slowly the client reads."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from deployments.api.errors import ApiError, explain

MAX_BACKLOG_BYTES = 16 * 2**20

_MUCH_BYTES = 2**16
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode = msgspec.json.Encoder().encode


class EventStream(Response):
    """Serve cancels the request's task when its client hangs up, which closes `messages` and so aborts the call."""

    def __init__(
        self, messages: AsyncGenerator[Any, None], chunks: Callable[[Any], Iterable[Any]], says_done: bool = True
    ) -> None:
        """A stream that fails ends with [DONE] in any case: that alone makes Moondream's client raise."""
        super().__init__()
        self._messages, self._chunks, self._says_done = messages, chunks, says_done
        self._backlog = bytearray()
        self._more = asyncio.Event()
        self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        drain = asyncio.create_task(self._drain())
        try:
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while True:
                await self._more.wait()
                self._more.clear()
                body, last = bytes(self._backlog), self._ended
                self._backlog.clear()
                await send({"type": "http.response.body", "body": body, "more_body": not last})
                if last:
                    return
        finally:
            drain.cancel()

    async def _drain(self) -> None:
        try:
            async with contextlib.aclosing(self._messages):
                async for message in self._messages:
                    if len(self._backlog) > MAX_BACKLOG_BYTES:
                        behind = f"the client fell more than {MAX_BACKLOG_BYTES >> 20} MB behind this stream"
                        raise ApiError(408, f"{behind}; read faster, or do not stream")
                    for chunk in self._chunks(message):
                        self._backlog += b"data: %b\n\n" % _encode(chunk)
                    if self._backlog:
                        self._more.set()
                    if len(self._backlog) > _MUCH_BYTES:
                        await asyncio.sleep(0)  # the next message may be there already
        except Exception as error:
            self._backlog += b"data: %b\n\n" % _encode(explain(error).body())
            self._says_done = True
        if self._says_done:
            self._backlog += b"data: [DONE]\n\n"
        self._ended = True
        self._more.set()
