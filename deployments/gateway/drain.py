"""The gateway with a door that `degas serve` closes when it stops, so that running requests can finish.

Deleting the application would not do: Serve drains replicas and gateways at once, and so fails the requests that are
waiting for a replica or moving to another.
"""

import os
from dataclasses import replace

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments import priority
from deployments.api.errors import ApiError
from deployments.cluster.local.environment import HOST_VARIABLE
from deployments.config.classes import ServerConfig
from deployments.gateway.routes import Gateway
from deployments.ray_compat import internals

_ALWAYS_OPEN = ("/metrics", "/status")


class DrainMiddleware(Gateway):
    def __init__(self, config: ServerConfig, handles: dict[str, DeploymentHandle]) -> None:
        super().__init__(replace(config, host=_public_host()), handles)
        self._closed, self._inside = False, 0
        if priority.engines_go_first(config):
            priority.give_way()

    def _add_guards(self, app: FastAPI) -> None:
        super()._add_guards(app)
        app.add_middleware(self._guard)

    async def close_door(self) -> int:
        """Refuse new requests from now on. Returns the number still running."""
        self._closed = True
        return self._inside

    def _guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] in _ALWAYS_OPEN:
                return await app(scope, receive, send)
            if self._closed:
                return await ApiError(503, "the server is stopping").response()(scope, receive, send)
            self._inside += 1
            try:
                await app(scope, receive, send)
            finally:
                self._inside -= 1

        return guarded


def _public_host() -> str:
    """Where the server listens in fact. On a cluster that Degas did not start, the config has no say in that."""
    address = internals.serve_address()
    return os.environ.get(HOST_VARIABLE) or (address and address[0]) or "0.0.0.0"
