"""A request's body, read within limits of size and time."""

import asyncio
import contextlib

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.api.body import MAX_BODY_BYTES
from deployments.api.errors import ApiError

BODY_SECONDS = 20
BYTES_PER_SECOND = 4096  # each so many that have come earn one more second


async def read_body(request: Request) -> bytes:
    """Raises ApiError or ClientDisconnect."""
    parts, size = [], 0
    # Read to the end even when there is too much: a client that is still sending would not see the error.
    async for part in request.stream():
        size += len(part)
        if size <= MAX_BODY_BYTES:
            parts.append(part)
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the request's body has {size:,} bytes but may have {MAX_BODY_BYTES:,}")
    if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        raise ApiError(415, f"the request's body is encoded with {encoding}; send it as it is")
    return b"".join(parts)


class UploadMiddleware:
    """Gives every request's body a deadline, whether or not its route reads it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        upload = _Upload(receive, send)
        await self._app(scope, upload.receive, upload.send)


class _Upload:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send, self._now = receive, send, asyncio.get_running_loop().time
        self._start = self._last = self._now()
        self._size, self._whole = 0, False

    async def receive(self) -> Message:
        if self._whole:
            return await self._receive()
        try:
            async with asyncio.timeout_at(BODY_SECONDS + min(self._last, self._start + self._size / BYTES_PER_SECOND)):
                message = await self._receive()
        except TimeoutError:
            pace = f"{BYTES_PER_SECOND:,} bytes a second, with no pause of {BODY_SECONDS} seconds"
            raise ApiError(408, f"the request's body came too slowly; send at least {pace}") from None
        self._size, self._last = self._size + len(message.get("body", b"")), self._now()
        self._whole = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        """An answer waits for the body's end, since a client that is still sending would not see it."""
        if not self._whole and message["type"] == "http.response.start":
            with contextlib.suppress(ApiError):
                while not self._whole and self._size <= MAX_BODY_BYTES:
                    await self.receive()
            if not self._whole:
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
        await self._send(message)
