"""The bound on a prompt's text, which holds before it is tokenized: that takes a hundred times its size in memory."""

from engine.errors import RequestError


def most_characters(context: int) -> int:
    return max(2**20, 32 * context)


class Allowance:
    """Counts the characters of one prompt. Raises RequestError, blaming `field`, once no context could hold them."""

    def __init__(self, context: int, field: str = "prompt") -> None:
        self._field = field
        self._most = self._left = most_characters(context)

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise RequestError(
                f"{self._field} has over {self._most:,} characters, which is too much for the model's context; "
                "shorten it",
                self._field,
            )
