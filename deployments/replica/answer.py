"""The answer to one call: its choices, its usage, and when its next message may leave."""

import asyncio
from time import perf_counter

from deployments.calls import Failure, Lost, Output, Usage
from deployments.replica.choice import Choice
from deployments.replica.skill import SkillChoice

AnyChoice = Choice | SkillChoice


class Answer:
    def __init__(self, stream: bool) -> None:
        self.stream = stream
        self.open: dict[int, AnyChoice] = {}  # by the engine's request id
        self.failure: Failure | Lost | None = None
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.arrived = self.submitted = perf_counter()
        self.queue_seconds: float | None = None
        self.first_token_at = 0.0
        self._changed: dict[int, AnyChoice] = {}
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._sent_at = 0.0

    def changed(self, choice: AnyChoice, now: float, gap: float) -> None:
        """Send the change once `gap` seconds have passed since the last message."""
        self._changed[choice.index] = choice
        if not self.open:
            self._due.set()
        elif self.stream:
            if (wait := self._sent_at + gap - now) < 0.001:  # timers are no finer
                self._due.set()
            elif self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(wait, self._due.set)

    def fail(self, failure: Failure | Lost) -> None:
        self.failure = failure
        self._due.set()

    async def next(self) -> Output | Failure | Lost:
        await self._due.wait()
        self._due.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self.failure:
            return self.failure
        self._sent_at = perf_counter()
        deltas = [choice.take() for choice in self._changed.values()]
        self._changed.clear()
        return Output(deltas, None if self.open else self._usage())

    def _usage(self) -> Usage:
        queue = self.queue_seconds or 0.0
        prefill = max(0.0, self.first_token_at - self.submitted - queue)
        decode = self._sent_at - self.first_token_at
        return Usage(self.prompt_tokens, self.cached_tokens, self.completion_tokens, queue, prefill, decode)
