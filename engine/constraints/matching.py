"""A grammar in its process, and one reply's way through it."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from engine.constraints import limits
from engine.constraints.process import MOST_MASKS, ForkServer, GrammarProcess, Order
from engine.protocol.request import Grammar

_NO_PROCESS = "no process could be started for structured output"


@dataclass(slots=True, eq=False)
class MatcherState:
    """How far a reply has come. All its tokens are kept, so that a new process can catch up."""

    id: int
    tokens: list[int] = field(default_factory=list)
    sent: int = 0  # of the tokens, to the present process
    mask: NDArray[np.int32] | None = None  # for the next token
    error: str | None = None

    @property
    def ready(self) -> bool:
        return self.mask is not None or self.error is not None


class CompiledGrammar:
    """Its replies share a process, and with it a lexer that grows as they use it.

    So a process that ends at a limit may only have been used up, and a new one takes over. A reply fails only if its
    mask is the first that a new process is asked for, and ends that too.
    """

    def __init__(self, grammar: Grammar, server: ForkServer) -> None:
        self.compiled = False  # at least once
        self.failure: str | None = None  # for good
        self.size = 0  # bytes
        self.patience = 0.0  # seconds that the loop may still wait for its masks
        self._grammar, self._server = grammar, server
        self._process: GrammarProcess | None = None
        self._compiling = self._fresh = False
        self._asked: Sequence[MatcherState] = ()  # of the process, and not answered yet
        self._lent: Sequence[MatcherState] = ()  # their masks are lines of the process's file
        self._ids = itertools.count()
        self._positions: dict[int, MatcherState] = {}
        self._ended: deque[int] = deque()

    @property
    def in_use(self) -> bool:
        return len(self._positions) > len(self._ended)

    def start(self) -> "GrammarConstraint":
        position = MatcherState(next(self._ids))
        self._positions[position.id] = position
        return GrammarConstraint(self, position)

    def end(self, position: MatcherState) -> None:
        """The garbage collector may call this at any time, on any thread."""
        self._ended.append(position.id)

    def compile(self) -> None:
        """Begins to. `receive` learns of the outcome."""
        costs = limits.COMPILE_SECONDS, limits.MASK_SECONDS, limits.GRAMMAR_BYTES
        try:
            self._process = GrammarProcess(self._server, Order(self._grammar, not self.compiled, *costs))
            self._compiling = self._fresh = True
        except OSError as error:
            self.failure = f"{_NO_PROCESS}: {error}"

    def request_masks(self, positions: Sequence[MatcherState]) -> bool:
        """Have the masks made that `positions` lack, once the process is free. Returns whether any is lacking."""
        if not (lacking := [each for each in positions if each.mask is None and each.error is None]):
            return False
        if not self._process and not self.failure:
            self.compile()
        if not self._process:
            for each in lacking:
                each.error = self.failure
            return False
        if not self._compiling and not self._asked:
            self._send(self._process, lacking[:MOST_MASKS])
        return True

    def receive(self, timeout: float) -> bool:
        """Take in the process's answer. Returns False if it is still at work after `timeout`."""
        if not (process := self._process) or not (self._compiling or self._asked):
            return True
        try:
            if not (answer := process.answer(timeout)):
                return False
            (error, self.size), lost = answer, False
        except (EOFError, ConnectionError):
            error, lost = None, True
        if self._compiling:
            if lost:
                error = self._over_limit("to compile", limits.COMPILE_SECONDS) if process.took_order else _NO_PROCESS
            self._compiling, self.failure = False, error
            self.compiled |= not self.failure
        else:
            if lost and self._fresh and not process.masks_done:
                error = self._over_limit("for one token", limits.MASK_SECONDS)
            self._take_masks(process, error)
        if lost or self.failure:
            self.close()
        return True

    def wait_for_masks(self, positions: Sequence[MatcherState], timeout: float) -> bool:
        """Whether all of `positions` are ready within `timeout`."""
        deadline = perf_counter() + timeout
        while self.receive(max(0, deadline - perf_counter())):
            if not self.request_masks(positions):
                return True
        return all(each.ready for each in positions)

    def close(self) -> None:
        """End the process. If a mask is asked for later, another starts."""
        if self._process:
            self._process.close()
        self._process, self._compiling, self._asked = None, False, ()
        for each in list(self._positions.values()):
            each.sent = 0

    def _send(self, process: GrammarProcess, positions: Sequence[MatcherState]) -> None:
        for each in self._lent:
            if each.mask is not None:
                each.mask = each.mask.copy()
        self._lent, replies, ended = (), [], []
        for each in positions:
            replies.append((each.id, each.tokens[each.sent :]))
        while self._ended:
            ended.append(self._positions.pop(self._ended.popleft()).id)
        try:
            process.ask((replies, ended))
            self._asked = positions
        except ConnectionError:
            self.close()

    def _take_masks(self, process: GrammarProcess, error: str | None) -> None:
        done = process.masks_done
        if error:
            self._asked[done].error = error
        self._lent, self._asked, self._fresh = self._asked[:done], (), False
        for each, mask in zip(self._lent, process.masks, strict=False):
            each.mask, each.sent = mask, len(each.tokens)

    def _over_limit(self, when: str, seconds: float) -> str:
        most = f"{seconds:g} s or {limits.GRAMMAR_BYTES >> 20} MB"
        return f"the {limits.name_of(self._grammar)} is too complex: it needs over {most} {when}; simplify it"


class GrammarConstraint:
    """One reply. Its grammar is in use for as long as this lives."""

    def __init__(self, grammar: CompiledGrammar, position: MatcherState) -> None:
        self.grammar, self.position = grammar, position

    def __del__(self) -> None:
        self.grammar.end(self.position)

    def advance(self, token: int) -> None:
        self.position.tokens.append(token)
        self.position.mask = None

    def fill(self, mask: NDArray[np.int32]) -> str | None:
        """Waits for the mask if it is not ready, so the loop calls it only when it is."""
        position = self.position
        while position.mask is None and position.error is None:
            self.grammar.wait_for_masks([position], 1)
        if position.mask is not None:
            mask[:] = position.mask
        return position.error
