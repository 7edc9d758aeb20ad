"""The API key. It is checked inside the gateway, so it holds on every port that leads there."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.gateway.errors import ApiError
from deployments.schemas.body import MAX_BODY_BYTES

OPEN_ROUTES = ("/health", "/metrics")
_ADVICE = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `X-Moondream-Auth: KEY`"


class Guard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _route(scope) in OPEN_ROUTES or self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await _discard_body(receive)
            await ApiError(401, _ADVICE).response()(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    def _admits(self, scope: Scope) -> bool:
        offered = []
        for name, value in scope["headers"]:
            scheme, _, token = value.partition(b" ")
            if name == b"x-moondream-auth":
                offered.append(value)
            elif name == b"authorization" and scheme.lower() == b"bearer":
                offered.append(token)
        # Digests, so that the time tells nothing of the key's length either.
        return any(hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest) for key in offered)


def _route(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


async def _discard_body(receive: Receive) -> None:
    """A client that is still sending would not see the refusal."""
    size = 0
    while size <= MAX_BODY_BYTES and (message := await receive()).get("more_body"):
        size += len(message.get("body", b""))
