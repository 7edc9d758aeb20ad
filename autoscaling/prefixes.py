"""Which prefixes a replica is likely to have cached, and the bitmap that tells every gateway so."""

from collections import OrderedDict
from collections.abc import Sequence

from autoscaling.hint import Mark

MOST_KEYS = 4096
_BYTES_PER_KEY = 4  # so one bit in 32 is set at most, and that is how often a key is found by chance


class Prefixes:
    """Forgets as the engine's cache does: the least recently used first, and a prompt from its end."""

    def __init__(self, capacity_tokens: int) -> None:
        self._room = capacity_tokens
        self._sizes: OrderedDict[int, int] = OrderedDict()  # by key, the tokens since the mark before
        self._bitmap: bytes | None = b""

    def add(self, marks: Sequence[Mark]) -> int:
        """Remember a prompt. Returns how many of its tokens were known."""
        sizes, known = self._sizes, 0
        for index in reversed(range(len(marks))):
            key, tokens = marks[index]
            if key in sizes:
                known = known or tokens
                sizes.move_to_end(key)
            else:
                sizes[key] = tokens - (marks[index - 1].tokens if index else 0)
                self._room -= sizes[key]
                self._bitmap = None
        while self._room < 0 or len(sizes) > MOST_KEYS:
            self._room += sizes.popitem(last=False)[1]
        return known

    def bitmap(self) -> bytes:
        if self._bitmap is None:
            bits = bytearray(max(256, _BYTES_PER_KEY * len(self._sizes)))
            for key in self._sizes:
                bits[(key >> 3) % len(bits)] |= 1 << (key & 7)
            self._bitmap = bytes(bits)
        return self._bitmap


def holds(bitmap: bytes, key: int) -> bool:
    return bool(bitmap and bitmap[(key >> 3) % len(bitmap)] >> (key & 7) & 1)
