"""The dialects that a gateway serves. A new API is a new folder, and its `routes` in this table."""

from collections.abc import Callable

from deployments.api.dialect import Backend, Route
from deployments.api.moondream import routes as moondream
from deployments.api.openai import routes as openai

DIALECTS: list[Callable[[Backend], list[Route]]] = [openai.routes, moondream.routes]
