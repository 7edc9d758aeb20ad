"""One served model, as the gateway reaches it. Every call to a replica goes through here."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.calls import Accepted, Call, Failure, Output
from deployments.config import ModelConfig
from deployments.gateway.errors import ApiError
from deployments.gateway.link import Link
from deployments.metrics import Mishaps, Report
from deployments.router import hint_for

# A replica whose engine has died turns calls away until three health checks have failed and Serve removes it.
_RETRIES, _RETRY_SECONDS = 100, 0.1


class Model:
    def __init__(self, config: ModelConfig, link: Link, gateway: str) -> None:
        self.name, self.config, self.link = config.name, config, link
        self.mishaps = Mishaps(self.name, gateway)

    async def generate(self, call: Call) -> AsyncGenerator[Accepted | Output, None]:
        """Accepted, then Outputs up to the one with the usage. Raises ApiError. Closing it aborts the call."""
        for retries in reversed(range(_RETRIES + 1)):
            with self._replica_may_die():
                messages = await self.link.send("generate", call, hint=hint_for(call))
            accepted, failure = False, None
            try:
                with self._replica_may_die():
                    async for message in messages:
                        if type(message) is Failure:
                            failure = message
                        else:
                            accepted = True
                            yield message
            except (GeneratorExit, asyncio.CancelledError):
                messages.cancel()
                raise
            if not failure:
                return
            if accepted or failure.status != 503 or not retries:
                raise ApiError(*failure)
            await asyncio.sleep(_RETRY_SECONDS)

    async def ask(self, method: str, *arguments: Any) -> Any:
        with self._replica_may_die():
            response = await self.link.send(method, *arguments)
            answer = await response
        if isinstance(answer, Failure):
            raise ApiError(*answer)
        return answer

    async def reports(self) -> list[Report]:
        """One from each replica whose engine is alive."""
        return await self.link.ask_all("report")

    @contextlib.contextmanager
    def _replica_may_die(self) -> Iterator[None]:
        try:
            yield
        except RayActorError:
            raise ApiError(503, "the replica serving this request died; send the request again") from None
        except DeploymentUnavailableError:
            raise ApiError(503, f"{self.name} has no replica that can start; see the server's log") from None
