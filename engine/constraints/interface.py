"""What the loop needs of a constraint."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from engine.constraints.matching import CompiledGrammar
    from engine.constraints.position import MatcherState


class Constraint(Protocol):
    @property
    def grammar(self) -> "CompiledGrammar | None":
        """Who makes its masks, if they are not to hand at once."""

    @property
    def position(self) -> "MatcherState | None":
        """Its place in that grammar."""

    @property
    def takes_drafts(self) -> bool:
        """Whether it can mask the positions after drafts in the next step that is planned."""

    def forecast(self, skip: int) -> Sequence[int]:
        """Drafts to follow the `skip` tokens that a step in flight may yet yield. They may be wrong."""

    def advance(self, token: int) -> None:
        """Take in a committed token. Each comes once, and the one that ends the reply never does."""

    def fill(self, masks: NDArray[np.int32]) -> str | None:
        """Set the bits of the tokens that may come next and clear the rest; or say why none can.

        Each further line of `masks` is for the token after one more of the step's drafts.
        """
