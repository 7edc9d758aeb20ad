"""One reply's place in its grammar, as the engine knows it: its tokens, its next masks, and what should come next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.constraints.process import UNKNOWN
from engine.protocol.layout import MAX_DRAFTS

_PLAIN_TOKENS = 8  # without drafts, after a late mask
# A reply is offered as many drafts as it has trust. One that is kept earns some, and one that is not costs a point.
_FIRST_TRUST, _TRUST_AFTER_PAUSE, _MOST_TRUST, _EARNED = 4, 2, 32, 3
_FIRST_PAUSE, _PAUSE_GROWTH = 8, 6  # tokens without forecasts, once no trust is left


@dataclass(slots=True, eq=False)
class MatcherState:
    """All its tokens are kept, so that a new process can catch up."""

    id: int
    tokens: list[int] = field(default_factory=list)
    sent: int = 0  # of the tokens, to the present process
    drafts: Sequence[int] = ()  # of the step that waits for its masks
    asked: Sequence[int] = ()  # the drafts that the process was last given
    masks: NDArray[np.int32] | None = None  # for the next token, and for the one after each of `asked`
    error: str | None = None
    ahead: Sequence[int] = ()  # what should follow `tokens`
    illegal: int = 0  # of `asked`, at their end
    plain_until: float = 0  # it runs no drafts until it has so many tokens
    offered: Sequence[int] = ()  # by the latest forecast
    on_trial: Sequence[int] = ()  # drafts from a forecast whose step is not yet committed
    pause: int = _FIRST_PAUSE
    trust: int = _FIRST_TRUST
    paused_until: int = 0  # nor does it get forecasts until so many

    @property
    def ready(self) -> bool:
        return self.masks is not None or self.error is not None

    @property
    def takes_drafts(self) -> bool:
        return len(self.tokens) >= self.plain_until

    @property
    def wants_forecast(self) -> bool:
        return len(self.tokens) >= self.paused_until

    def expect(self, drafts: Sequence[int]) -> None:
        """A step is about to want masks for these."""
        self.drafts = drafts
        self.on_trial = drafts if drafts and drafts == self.offered[: len(drafts)] else ()
        if drafts and drafts != self.asked:
            self.masks = None

    def covers(self, drafts: Sequence[int]) -> bool:
        """Whether a step that runs `drafts` can go on."""
        return self.error is not None or (self.masks is not None and (not drafts or drafts == self.asked))

    def fall_behind(self) -> None:
        """Its position is run again without drafts. Other drafts would need other masks, which could be late too."""
        self.drafts, self.plain_until = (), max(self.plain_until, len(self.tokens) + _PLAIN_TOKENS)

    def give_up_drafts(self) -> None:
        self.drafts, self.plain_until = (), math.inf

    def foresee(self, legal: int, tokens: list[int]) -> None:
        self.ahead, self.illegal = [*self.asked[:legal], *tokens], len(self.asked) - legal

    def forecast(self, skip: int) -> Sequence[int]:
        if not self.ahead or not self.takes_drafts:
            return ()
        ahead = self.ahead[max(0, skip - self.illegal) :][: min(self.trust, MAX_DRAFTS)]  # no illegal draft is kept
        self.offered = ahead[: ahead.index(UNKNOWN)] if UNKNOWN in ahead else ahead
        return self.offered

    def advance(self, token: int) -> None:
        self.tokens.append(token)
        self.masks, self.drafts = None, ()
        if ahead := self.ahead:
            self.ahead = ahead[1:] if ahead[0] in (token, UNKNOWN) else ()
        if self.on_trial:
            self._judge(token)

    def _judge(self, token: int) -> None:
        if token == self.on_trial[0]:
            self.on_trial, self.trust = self.on_trial[1:], min(self.trust + _EARNED, _MOST_TRUST)
            self.pause = _FIRST_PAUSE if self.trust == _MOST_TRUST else self.pause
            return
        self.on_trial, self.trust = (), self.trust - len(self.on_trial)
        if self.trust <= 0:
            self.trust, self.paused_until = _TRUST_AFTER_PAUSE, len(self.tokens) + self.pause
            self.pause *= _PAUSE_GROWTH
