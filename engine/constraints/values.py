"""A constraint over a reply whose tokens may carry coordinates and sizes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.constraints.interface import Constraint
from engine.protocol.automata import plain_token
from engine.protocol.spec import RegionSpec


class WithoutValues:
    """Shows `inner` the vocabulary's tokens alone."""

    def __init__(self, inner: Constraint, spec: RegionSpec) -> None:
        self._inner, self._spec = inner, spec
        self.grammar, self.position = inner.grammar, inner.position

    @property
    def takes_drafts(self) -> bool:
        """Drafts are the vocabulary's tokens, and one that gets a value no longer equals its draft."""
        return self._inner.takes_drafts

    def forecast(self, skip: int) -> Sequence[int]:
        return self._inner.forecast(skip)

    def advance(self, token: int) -> None:
        self._inner.advance(plain_token(token, self._spec))

    def fill(self, masks: NDArray[np.int32]) -> str | None:
        return self._inner.fill(masks)
