"""Asking every replica of a deployment. This leans on a private method of Serve's: check it when Ray changes."""

import asyncio
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle


async def ask_all(handle: DeploymentHandle, method: str, seconds: float) -> list[Any]:
    """The answers that come in time. Serve's own timeout would lose them all for one replica that hangs."""
    try:
        calls = await asyncio.wait_for(handle.broadcast(method)._fetch_replica_results_async(), seconds)
    except (DeploymentUnavailableError, TimeoutError):
        return []
    waits = (asyncio.wait_for(call.get_async(), seconds) for call in calls)
    answers = await asyncio.gather(*waits, return_exceptions=True)
    return [answer for answer in answers if not isinstance(answer, BaseException)]
