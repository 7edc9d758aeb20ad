"""The logprobs of one choice, with each token's bytes and its place in the text."""

import codecs
from collections.abc import Iterable, Sequence

from deployments.messages import Scored
from engine.protocol.results import Logprobs
from engine.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def offsets(pieces: Iterable[bytes], length: int) -> list[int]:
    """Where each piece starts in a text of `length` characters that ends with the last."""
    decode, starts, end = _Utf8Decoder("replace").decode, [], 0
    for piece in pieces:
        starts.append(end)
        end += len(decode(piece))
    dropped = max(0, end - length)  # some tokenizers put a space before the text
    return [max(0, start - dropped) for start in starts]


class Scores:
    """A token spells its text, so its score is held back for as long as that text may be part of a stop string."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer = tokenizer
        self._decode = _Utf8Decoder("replace").decode
        self._end = start
        self._ready: list[Scored] = []
        self._held: list[tuple[Scored, int]] = []  # with where its text ends

    def add_prompt(self, token: int, logprobs: Logprobs | None, offset: int) -> None:
        self._ready.append(self._scored(token, logprobs, offset))

    def add(self, logprobs: Logprobs) -> None:
        scored = self._scored(logprobs.token, logprobs, self._end)
        self._end += len(self._decode(self._tokenizer.shown_bytes(logprobs.token)))
        self._held.append((scored, self._end))

    def take(self, shown: int | None, *, cut: bool = False) -> list[Scored]:
        """The scores of the first `shown` characters, or of all. With `cut`, the text ends there for good."""
        count = sum(shown is None or (each.offset < shown and (cut or end <= shown)) for each, end in self._held)
        taken = self._ready + [each for each, _ in self._held[:count]]
        self._ready, self._held = [], self._held[count:]
        return taken

    @property
    def held(self) -> list[Scored]:
        return [each for each, _ in self._held]

    def restore(self, held: Sequence[Scored]) -> None:
        """After a replay without logprobs, put the true scores in place of those still held."""
        self._held = [(true, end) for true, (_, end) in zip(held, self._held, strict=True)]

    def _scored(self, token: int, logprobs: Logprobs | None, offset: int) -> Scored:
        piece = self._tokenizer.token_bytes
        if logprobs is None:
            return Scored(piece(token), None, [], offset)
        return Scored(piece(token), logprobs.logprob, [(piece(each), value) for each, value in logprobs.top], offset)
