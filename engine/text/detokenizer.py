"""Text from tokens as they arrive. The cost of a token does not depend on the length of the reply."""

import codecs
from collections.abc import Sequence

from engine.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives whole characters only. `starts_text` is false where the tokens continue a text."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        self.dropped = 0  # characters that the tokens spell before the text begins
        self._bytes = tokenizer.shown_bytes
        self._decode = _Utf8Decoder("replace").decode
        self._strip = starts_text and tokenizer.strips_first_space

    def add(self, token: int) -> str:
        text = self._decode(self._bytes(token))
        if self._strip and text:
            self._strip, self.dropped = False, int(text[0] == " ")
            return text[self.dropped :]
        return text

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._decode(b"", True)


class StopStrings:
    """Passes text on, but holds back any end of it that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""
        self._starts = [0] * len(stops)  # in what is held, where each may have begun; these only move on

    @property
    def held(self) -> int:
        return len(self._held)

    def add(self, text: str, *, armed: bool = True) -> str:
        """The text that is now safe to send. A stop string that ends while not `armed` is ordinary text."""
        text = self._held + text
        if armed:
            places = [(text.find(stop, start), stop) for stop, start in zip(self._stops, self._starts, strict=True)]
            if matches := [place for place in places if place[0] >= 0]:
                start, self.found = min(matches)
                self.flush()
                return text[:start]
        starts = [unfinished(text, stop, start) for stop, start in zip(self._stops, self._starts, strict=True)]
        safe = min(starts, default=len(text))
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held


def unfinished(text: str, word: str, earliest: int = 0) -> int:
    """Where the longest end of `text` begins that more text could turn into `word`; the length if none does."""
    start = text.find(word[0], max(earliest, len(text) - len(word) + 1))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return len(text) if start < 0 else start
