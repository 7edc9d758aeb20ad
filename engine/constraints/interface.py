"""What the loop needs of a constraint."""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from engine.constraints.matching import CompiledGrammar, MatcherState


class Constraint(Protocol):
    @property
    def grammar(self) -> "CompiledGrammar | None":
        """Who makes its masks, if they are not to hand at once."""

    @property
    def position(self) -> "MatcherState | None":
        """Its place in that grammar."""

    def advance(self, token: int) -> None:
        """Take in a committed token. Each comes once, and the one that ends the reply never does."""

    def fill(self, mask: NDArray[np.int32]) -> str | None:
        """Set the bits of the tokens that may come next and clear the rest; or say why none can."""
