"""The gateway with a door that `degas serve` closes when it stops, so that running requests can finish.

Deleting the application would not do: Serve drains replicas and gateways at once, and so fails the requests that are
waiting for a replica or moving to another.
"""

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments import priority
from deployments.config import ServerConfig
from deployments.gateway.errors import ApiError
from deployments.gateway.routes import Gateway

_ALWAYS_OPEN = ("/metrics", "/status")


class Door(Gateway):
    def __init__(self, config: ServerConfig, handles: dict[str, DeploymentHandle]) -> None:
        super().__init__(config, handles)
        self._closed, self._inside = False, 0
        if priority.engines_go_first(config):
            priority.give_way()

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = super().__serve_build_asgi_app__()
        app.add_middleware(self._guard)
        return app

    async def close_door(self) -> int:
        """Refuse new requests from now on. Returns the number still running."""
        self._closed = True
        return self._inside

    def _guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] in _ALWAYS_OPEN:
                return await app(scope, receive, send)
            if self._closed:
                while (await receive()).get("more_body"):  # a client that is still sending would not see the answer
                    pass
                return await ApiError(503, "the server is stopping").response()(scope, receive, send)
            self._inside += 1
            try:
                await app(scope, receive, send)
            finally:
                self._inside -= 1

        return guarded
