"""One served model, as the gateway reaches it. Every call to a replica goes through here."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from deployments.calls import Accepted, Call, Failure, Output
from deployments.gateway.broadcast import ask_all
from deployments.gateway.errors import ApiError
from deployments.metrics import Report

_REPORT_SECONDS = 2
# A replica whose engine has died turns calls away until three health checks have failed and Serve removes it.
_RETRIES, _RETRY_SECONDS = 100, 0.1


class Model:
    def __init__(self, name: str, handle: DeploymentHandle) -> None:
        self.name = name
        self._handle = handle
        self._generate = handle.options(method_name="generate", stream=True)

    async def generate(self, call: Call) -> AsyncGenerator[Accepted | Output, None]:
        """Accepted, then Outputs up to the one with the usage. Raises ApiError. Closing it aborts the call."""
        for retries in reversed(range(_RETRIES + 1)):
            messages: Any = self._generate.remote(call)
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
            response: Any = getattr(self._handle, method).remote(*arguments)
            answer = await response
        if isinstance(answer, Failure):
            raise ApiError(*answer)
        return answer

    async def reports(self) -> list[Report]:
        """One from each replica whose engine is alive."""
        return [report for report in await ask_all(self._handle, "report", _REPORT_SECONDS) if report]

    @contextlib.contextmanager
    def _replica_may_die(self) -> Iterator[None]:
        try:
            yield
        except RayActorError:
            raise ApiError(503, "the replica serving this request died; send the request again") from None
        except DeploymentUnavailableError:
            raise ApiError(503, f"{self.name} has no replica that can start; see the server's log") from None
