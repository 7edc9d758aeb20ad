"""Requests that have reached the engine and are not in its loop yet."""

from collections import OrderedDict
from collections.abc import Iterator

from engine.protocol.request import Request

# Checking a request takes time in its size, so a burst is taken in over several ticks: about a millisecond in each.
_TOKENS_PER_TICK, _TOKENS_PER_REQUEST, _TOKENS_PER_BIAS = 16_384, 512, 16


class Inbox:
    """Groups take turns, so the last of one caller's thousands is not ahead of the next caller's only one."""

    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}  # by id; deleting one aborts it
        self._turns: OrderedDict[object, list[int]] = OrderedDict()

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        key = (request.id,) if request.group is None else request.group
        self._turns.setdefault(key, []).append(request.id)

    def take(self) -> Iterator[Request]:
        """One tick's worth."""
        budget = _TOKENS_PER_TICK
        while self._turns and budget > 0:
            key, ids = self._turns.popitem(last=False)
            request = self.requests.pop(ids.pop(0), None)
            if ids:
                self._turns[key] = ids
            if request:
                params = request.params
                budget -= _TOKENS_PER_REQUEST + len(request.prompt) + len(request.resumed)
                budget -= len(params.allowed_token_ids or ()) + _TOKENS_PER_BIAS * len(params.logit_bias)
                yield request
