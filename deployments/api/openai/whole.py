"""A reply that is not streamed. A large one is encoded as its pieces come, and sent in pieces too."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from deployments.api.errors import ApiError, json_response
from deployments.api.openai.replies import Reply
from deployments.messages import Delta, Output, ToolDelta, Usage

MAX_REPLY_BYTES = 256 * 2**20

_SEND_BYTES = 2**18
_encode = msgspec.json.Encoder().encode


async def whole_response(reply: Reply, messages: AsyncGenerator[Output, None]) -> Response:
    """Raises ApiError, and aborts the call, if the reply outgrows its limit."""
    body = _Body(reply)
    async with contextlib.aclosing(messages):
        async for output in messages:
            if output.usage and not body.begun:
                response = json_response(reply.whole(output))
                continue
            for delta in output.deltas:
                body.add(delta)
            if body.size > MAX_REPLY_BYTES:
                large = f"the reply has grown past {MAX_REPLY_BYTES >> 20} MiB"
                advice = "stream it, or ask for fewer choices, tokens or logprobs"
                raise ApiError(400, f"{large}; {advice}", code="reply_too_large")
            if output.usage:
                response = _PiecesResponse(body.pieces(output.usage))
            await asyncio.sleep(0)  # the next message may be there already
    return response


class _Choice:
    """The sum of a choice's deltas, with its logprobs as JSON."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.tools: dict[int, ToolDelta] = {}
        self.columns: dict[str, list[bytes]] = {}  # for each list in its logprobs: items, and the commas between


class _Body:
    def __init__(self, reply: Reply) -> None:
        self.size = 0  # bytes, or characters where they are not encoded yet
        self._reply = reply
        self._open: dict[int, _Choice] = {}
        self._finished: dict[int, list[bytes]] = {}

    @property
    def begun(self) -> bool:
        return bool(self._open or self._finished)

    def add(self, delta: Delta) -> None:
        choice = self._open.setdefault(delta.choice, _Choice())
        choice.text.append(delta.text)
        choice.reasoning.append(delta.reasoning)
        self.size += len(delta.text) + 2 * len(delta.reasoning)
        for call in delta.tools:
            earlier = choice.tools.get(call.number, call._replace(arguments=""))
            choice.tools[call.number] = earlier._replace(arguments=earlier.arguments + call.arguments)
            self.size += len(call.arguments)
        logprobs = self._reply.logprobs(delta.logprobs)
        for name, items in (logprobs or {}).items():
            if items:
                column = choice.columns.setdefault(name, [])
                column += b"," if column else b"[", _encode(items)[1:-1]
                self.size += len(column[-1])
        if delta.finish:
            self._finished[delta.choice] = list(self._encoded(self._open.pop(delta.choice), delta))

    def pieces(self, usage: Usage) -> deque[bytes]:
        pieces = deque([_encode(self._reply.envelope(usage))[:-1] + b',"choices":['])
        for at, index in enumerate(sorted(self._finished)):
            pieces += b"," if at else b"", *self._finished.pop(index)
        pieces.append(b"]}")
        return pieces

    def _encoded(self, choice: _Choice, last: Delta) -> Iterator[bytes]:
        text, reasoning, tools = "".join(choice.text), "".join(choice.reasoning), list(choice.tools.values())
        shape = self._reply.choice(last._replace(text=text, reasoning=reasoning, tools=tools, logprobs=None))
        if last.logprobs is None:
            yield _encode(shape)
            return
        del shape["logprobs"]
        yield _encode(shape)[:-1] + b',"logprobs":'
        empty: dict[str, Any] = self._reply.logprobs([]) or {}
        for at, (name, nothing) in enumerate(empty.items()):
            yield (b"," if at else b"{") + _encode(name) + b":"
            yield from (*choice.columns[name], b"]") if name in choice.columns else (_encode(nothing),)
        yield b"}}"


class _PiecesResponse(Response):
    def __init__(self, pieces: deque[bytes]) -> None:
        super().__init__(headers={"content-length": str(sum(map(len, pieces)))}, media_type="application/json")
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while self._pieces:
            part = bytearray()
            while self._pieces and len(part) < _SEND_BYTES:
                part += self._pieces.popleft()
            await send({"type": "http.response.body", "body": bytes(part), "more_body": bool(self._pieces)})
            await asyncio.sleep(0)
