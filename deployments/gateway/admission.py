"""Where requests wait for a replica: only so many, and only so long."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from deployments.api.errors import ApiError
from deployments.config.classes import ModelConfig

ROUTING_SECONDS = 1.0  # until then a request is only being routed, and a burst needs no room here


class AdmissionQueue:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.queued: set[Ticket] = set()
        self._fetching = 0

    @property
    def full(self) -> bool:
        return len(self.queued) >= self.config.max_queued_requests

    @contextlib.contextmanager
    def ticket(self, admitted: bool = False) -> Iterator["Ticket"]:
        """One search for a replica. A request that a replica has `admitted` before is never refused for room."""
        if self.full and not admitted:
            raise _no_room(self.config)
        ticket = Ticket(self, admitted)
        try:
            yield ticket
        finally:
            self.queued.discard(ticket)

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """The wait for a request's images. It is counted apart, so that a slow host keeps out no other request."""
        if self.full:
            raise _no_room(self.config)
        if self._fetching >= self.config.max_queued_requests:
            raise _no_room(self.config, "their images")
        self._fetching += 1
        try:
            yield
        finally:
            self._fetching -= 1


class Ticket:
    def __init__(self, queue: AdmissionQueue, admitted: bool) -> None:
        self._queue, self._admitted = queue, admitted
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._refused = False

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Ends what it holds with an ApiError, once there is no room or no time left."""
        config = self._queue.config
        try:
            async with asyncio.timeout_at(self._began + config.replica_timeout) as limit:
                queueing = self._loop.call_at(self._began + ROUTING_SECONDS, self._enqueue, limit)
                try:
                    yield
                finally:
                    queueing.cancel()
        except TimeoutError:
            if self._refused:
                raise _no_room(config) from None
            late = f"no replica of {config.name} took the request within {config.replica_timeout:g} seconds"
            raise ApiError(503, f"{late} (--replica-timeout); send it again, and see the server's log") from None

    def _enqueue(self, limit: asyncio.Timeout) -> None:
        if self._admitted or self in self._queue.queued or not self._queue.full:
            self._queue.queued.add(self)
        elif not limit.expired():
            self._refused = True
            limit.reschedule(self._loop.time())


def _no_room(config: ModelConfig, awaited: str = "") -> ApiError:
    waiting = f"{config.max_queued_requests:,} requests already wait for {awaited or f'a replica of {config.name}'}"
    return ApiError(503, f"{waiting} (--max-queued-requests); send this one again later", code="queue_full")
