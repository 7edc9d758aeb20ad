"""A compiled grammar, and one reply's way through it."""

from time import thread_time

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

_MASK_SECONDS_PER_TOKEN = 2e-7  # of the vocabulary; thrice what a grammar takes that is parsed letter by letter
_MASK_CREDIT_SECONDS = 0.2


class CompiledGrammar:
    """Despite its name, llguidance's `deep_copy` shares the lexer, which is built as it is used, behind a lock.

    So each reply makes the masks of the next cheaper, but the masks of one grammar are filled one at a time. And a
    lexer that has outgrown its limits fails in every copy, for good.
    """

    def __init__(self, matcher: LLMatcher, vocab: int) -> None:
        self.mask_seconds = vocab * _MASK_SECONDS_PER_TOKEN  # what one may take on average
        self.spoiled = False  # a reply has failed, so later ones should have it compiled anew
        self._matcher = matcher

    def start(self) -> "GrammarConstraint":
        return GrammarConstraint(self, self._matcher.deep_copy())


class GrammarConstraint:
    def __init__(self, grammar: CompiledGrammar, matcher: LLMatcher) -> None:
        self.grammar, self.matcher = grammar, matcher
        self._credit = _MASK_CREDIT_SECONDS

    def advance(self, token: int) -> None:
        if not self.matcher.consume_token(token):  # the next mask says why
            self.grammar.spoiled = True

    def fill(self, mask: NDArray[np.int32]) -> str | None:
        began = thread_time()
        self.matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self.matcher.is_error():
            self.grammar.spoiled = True
            return f"the grammar cannot go on: {brief(self.matcher.get_error())}"
        # Every stream waits for this mask, so a grammar may not be slow for long.
        allowed = self.grammar.mask_seconds
        self._credit = min(self._credit + allowed, _MASK_CREDIT_SECONDS) - (thread_time() - began)
        if self._credit < 0:
            return f"the grammar is too ambiguous: its masks take over {1000 * allowed:.0f} ms each; simplify it"
        return None


def brief(error: str) -> str:
    """One of llguidance's messages, as one line for the user."""
    return " ".join(error.replace("<non-verbose/>", "").split())[:400]
