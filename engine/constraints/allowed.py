"""The simplest constraint: one fixed list of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.protocol.layout import mask_words


class AllowedTokens:
    grammar = position = None
    takes_drafts = True

    def __init__(self, tokens: Sequence[int], vocab: int) -> None:
        bits = np.zeros(mask_words(vocab) * 32, dtype=bool)
        bits[list(tokens)] = True
        self._mask = np.packbits(bits, bitorder="little").view(np.int32)

    def forecast(self, skip: int) -> Sequence[int]:
        return ()

    def advance(self, token: int) -> None:
        """The list is the same after every token."""

    def fill(self, masks: NDArray[np.int32]) -> None:
        masks[:] = self._mask
