"""What the loop needs of a constraint."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    matcher: Any  # llguidance's, if that alone makes the mask; otherwise None
    grammar: Any  # the compiled grammar whose lexer that matcher shares

    def advance(self, token: int) -> None:
        """Take in a committed token. Each comes once, and the one that ends the reply never does."""

    def fill(self, mask: NDArray[np.int32]) -> str | None:
        """Set the bits of the tokens that may come next and clear the rest; or say why none can."""
