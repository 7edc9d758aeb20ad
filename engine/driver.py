"""Drives a loop from the caller's own thread, and gathers its results into replies for the Python API."""

import itertools
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from engine.errors import DegasError
from engine.messages import Logprobs, Reason, Results
from engine.pipeline.loop import Loop
from engine.request import Request
from engine.skills.reader import Json, Reader
from engine.text.reply import Delta, ReplyParser, ToolCall, assemble
from engine.text.transcript import Transcript


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # all that were generated, with the one that ended the reply
    finish_reason: Literal["stop", "length", "tool_calls", "error"]
    prompt_token_ids: list[int]
    logprobs: list[Logprobs]  # one for each token, if they were asked for
    prompt_logprobs: list[Logprobs]  # from the prompt's second token on, if they were asked for
    reasoning: str
    tool_calls: list[ToolCall]
    error: str | None


@dataclass
class Draft:
    """A reply in the making."""

    request: Request
    transcript: Transcript
    parser: ReplyParser
    deltas: list[Delta] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    reply: Reply | None = None

    def add(self, token: int, logprobs: Logprobs | None) -> bool:
        """Whether the text has ended the reply, which the engine does not know."""
        if logprobs:
            self.logprobs.append(logprobs)
        if text := self.transcript.add(token):
            self.deltas += self.parser.feed(text)
        return bool(self.transcript.reason or self.parser.done)

    def finish(self, reason: Reason, error: str | None = None) -> None:
        self.deltas += self.parser.finish(self.transcript.finish(reason))
        message, reason = assemble(self.deltas), self.transcript.reason or reason
        self.reply = Reply(
            text=message.content,
            token_ids=self.transcript.tokens,
            finish_reason="tool_calls" if message.tool_calls and reason == "stop" else reason,
            prompt_token_ids=list(self.request.prompt),
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            reasoning=message.reasoning,
            tool_calls=message.tool_calls,
            error=error,
        )


@dataclass
class SkillDraft:
    """A skill's result in the making."""

    request: Request
    reader: Reader
    reply: Json | None = None

    def add(self, token: int, logprobs: Logprobs | None) -> bool:
        self.reader.add(token)
        return False

    def finish(self, reason: Reason, error: str | None = None) -> None:
        self.reader.finish()
        self.reply = {"error": error} if reason == "error" else self.reader.result()


AnyDraft = Draft | SkillDraft


class Driver:
    def __init__(self, loop: Loop) -> None:
        self.info = loop.info
        self.ids = itertools.count()
        self.abandoned: list[AnyDraft] = []  # aborted at the next step, as the garbage collector may run inside one
        self._loop: Loop | None = loop
        self._drafts: dict[int, AnyDraft] = {}
        self._lock = threading.Lock()

    def add(self, drafts: Iterable[AnyDraft]) -> None:
        with self._turn():
            loop = self._open_loop()
            for draft in drafts:
                loop.add(draft.request)
                self._drafts[draft.request.id] = draft

    def abort(self, drafts: Iterable[AnyDraft]) -> None:
        with self._turn():
            for draft in drafts:
                self._drop(draft)

    def step(self) -> None:
        with self._turn():
            loop = self._open_loop()
            while self.abandoned:
                self._drop(self.abandoned.pop())
            if results := loop.tick():
                self._deliver(results)

    def close(self) -> None:
        with self._lock:
            if self._loop:
                self._loop.close()
            self._loop = None

    def _deliver(self, results: Results) -> None:
        for request, logprobs in results.prompt_logprobs:
            if isinstance(draft := self._drafts.get(request), Draft):
                draft.prompt_logprobs.append(logprobs)
        for request, token in zip(results.requests, results.tokens, strict=True):
            if (draft := self._drafts.get(request)) and draft.add(token, results.logprobs.get(request)):
                self._drop(draft)
                draft.finish("stop")
        for request, reason, error in results.finishes:
            if draft := self._drafts.pop(request, None):
                draft.finish(reason, error)

    def _drop(self, draft: AnyDraft) -> None:
        if self._drafts.pop(draft.request.id, None) and self._loop:
            self._loop.abort(draft.request.id)

    def _open_loop(self) -> Loop:
        if not self._loop:
            raise DegasError("this LLM is closed; make a new one")
        return self._loop

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Sole use of the loop. Ctrl-C waits until the turn is over, since half a tick would lose a slot."""
        with self._lock:
            handler = signal.getsignal(signal.SIGINT)
            if threading.current_thread() is not threading.main_thread() or not callable(handler):
                yield
                return
            caught = []
            signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
            try:
                yield
            finally:
                signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
