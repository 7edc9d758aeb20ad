"""The bound on a prompt's text, which holds before it is tokenized: that takes a hundred times its size in memory."""

from engine.errors import context_exceeded


def most_characters(context: int) -> int:
    return max(2**20, 32 * context)


class Allowance:
    """Counts the characters of one prompt. Raises RequestError, blaming `field`, once no context could hold them."""

    def __init__(self, context: int, field: str = "prompt") -> None:
        self._context, self._field = context, field
        self._most = self._left = most_characters(context)

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            complaint = f"{self._field} has over {self._most} characters; shorten it"
            raise context_exceeded(self._context, complaint, self._field)
