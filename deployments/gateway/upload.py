"""A request's body, read within limits of size and time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from deployments.gateway.errors import ApiError
from deployments.schemas.body import MAX_BODY_BYTES

BODY_SECONDS = 20
BYTES_PER_SECOND = 4096  # each so many that have come earn one more second


async def read_body(request: Request) -> bytes:
    """Raises ApiError or ClientDisconnect."""
    parts, size = [], 0
    # Read to the end even when there is too much: a client that is still sending would not see the error.
    async for part in _parts(request):
        size += len(part)
        if size <= MAX_BODY_BYTES:
            parts.append(part)
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the request's body has {size:,} bytes but may have {MAX_BODY_BYTES:,}")
    if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        raise ApiError(415, f"the request's body is encoded with {encoding}; send it as it is")
    return b"".join(parts)


async def refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer once the body is over, since a client that is still sending would not see the refusal."""
    size = 0
    with contextlib.suppress(ApiError, ClientDisconnect):
        async for part in _parts(Request(scope, receive)):
            if (size := size + len(part)) > MAX_BODY_BYTES:
                break
    await error.response()(scope, receive, send)


async def _parts(request: Request) -> AsyncIterator[bytes]:
    now, stream, size = asyncio.get_running_loop().time, request.stream(), 0
    start = last = now()
    while True:
        try:
            async with asyncio.timeout_at(BODY_SECONDS + min(last, start + size / BYTES_PER_SECOND)):
                part = await anext(stream, None)
        except TimeoutError:
            pace = f"{BYTES_PER_SECOND:,} bytes a second, with no pause of {BODY_SECONDS} seconds"
            raise ApiError(408, f"the request's body came too slowly; send at least {pace}") from None
        if part is None:
            return
        size, last = size + len(part), now()
        yield part
