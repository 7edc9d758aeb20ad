"""From a reply's tokens to the stream frames and the result of Moondream's API."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from engine.text.detokenizer import Detokenizer
from engine.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Reader(ABC):
    """Reads one reply. All that it gives depends on the tokens alone, so a new one can replay them and go on."""

    @abstractmethod
    def add(self, token: int) -> list[Json]:
        """The frames that this token completes."""

    @abstractmethod
    def finish(self) -> list[Json]:
        """The last frames, however the reply ended. The very last has `completed` true."""

    @abstractmethod
    def result(self) -> Json:
        """The whole answer, after `finish`."""


class Words:
    """Text as its tokens arrive, without the space that it may begin with."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self.text = ""
        self._detokenizer, self._end_tokens = Detokenizer(tokenizer, starts_text=False), end_tokens

    def add(self, token: int) -> str:
        return "" if token in self._end_tokens else self._kept(self._detokenizer.add(token))

    def flush(self) -> str:
        return self._kept(self._detokenizer.flush())

    def _kept(self, piece: str) -> str:
        piece = piece if self.text else piece.lstrip()
        self.text += piece
        return piece


class Prose(Reader):
    """A reply that is one text, given under `key`."""

    def __init__(self, key: str, words: Words) -> None:
        self._key, self._words = key, words

    def add(self, token: int) -> list[Json]:
        return chunk(self._words.add(token))

    def finish(self) -> list[Json]:
        return [{"chunk": self._words.flush(), "completed": True}]

    def result(self) -> Json:
        return {self._key: self._words.text}


def chunk(text: str) -> list[Json]:
    return [{"chunk": text, "completed": False}] if text else []
