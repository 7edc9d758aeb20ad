"""A route for each skill, and the writer of their replies."""

from collections.abc import AsyncIterator
from functools import partial

from fastapi import Response

from deployments.api.dialect import DONE, Backend, Route, Writer, event
from deployments.api.errors import ApiError, json_response
from deployments.api.moondream.bodies import SKILL_BODIES, SkillBody
from deployments.messages import Accepted, DeltaBatch


def routes(backend: Backend) -> list[Route]:
    generate = partial(backend.generate, SkillWriter)
    return [Route(f"/v1/{skill}", generate, str(body.__doc__), body) for skill, body in SKILL_BODIES.items()]


class SkillWriter(Writer):
    def __init__(self, body: SkillBody, request_id: str, model: str, accepted: Accepted) -> None:
        self._request_id = request_id

    def events(self, batch: DeltaBatch) -> bytes:
        return b"".join(map(event, batch.deltas[0].frames))

    def last_event(self, error: ApiError | None) -> bytes:
        """Only a stream that fails ends with [DONE]: that alone makes Moondream's client raise."""
        return event(error.body()) + DONE if error else b""

    async def whole(self, batches: AsyncIterator[DeltaBatch]) -> Response:
        (batch,) = [each async for each in batches]
        (result,) = batch.deltas[0].frames
        return json_response(result | {"request_id": self._request_id})
