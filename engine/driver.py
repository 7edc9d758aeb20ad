"""Drives a loop from its callers' own threads, for the Python API."""

import itertools
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from engine.core.loop import Loop
from engine.drafts import AnyDraft, Draft
from engine.errors import DegasError
from engine.protocol.results import Results


class Driver:
    def __init__(self, loop: Loop) -> None:
        self.info = loop.info
        self.ids = itertools.count()
        self.abandoned: list[AnyDraft] = []  # aborted at the next step, as the garbage collector may run inside one
        self._loop: Loop | None = loop
        self._drafts: dict[int, AnyDraft] = {}
        self._lock = threading.Lock()

    def check(self, draft: AnyDraft) -> None:
        """Raise RequestError if its grammar cannot be used. That can be slow, so other threads go on stepping."""
        if grammar := draft.request.params.grammar:
            self._open_loop().grammars.compiler.check(grammar)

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
        for index, (request, token) in enumerate(zip(results.requests, results.tokens, strict=True)):
            if (draft := self._drafts.get(request)) and draft.add(token, results.logprobs.get(index)):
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
