"""Guesses the fixed text that a reply is about to write, such as an object's next key, to be run as drafts.

A forecast rests on the grammar and on that one reply. Nothing is learned from others.
"""

from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from engine.constraints.process import UNKNOWN
from engine.protocol.layout import MAX_DRAFTS

RECENT_TOKENS = 64  # in which a reply's style is looked for

_FEW_WORDS = 48  # a mask that has tokens in more of its words is for free text
_MOST_BYTES = 128
_MOST_FORCED_BYTES = 4096  # llguidance finds them all at each call, so a grammar with more gets no forecasts
_SPECIAL = b"\xff"  # begins a special token among forced bytes
_CACHED = 256


class Forecaster:
    def __init__(self, tokenizer: LLTokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._tokens_of, self._word_in = lru_cache(_CACHED)(self._tokenize), lru_cache(_CACHED)(self._longest_word)
        self._too_long = False

    def has_chance(self, mask: NDArray[np.int32]) -> bool:
        return not self._too_long and int(np.count_nonzero(mask)) <= _FEW_WORDS

    def forecast(self, matcher: LLMatcher, mask: NDArray[np.int32], recent: list[int]) -> list[int]:
        """What should follow the `recent` tokens, after which `matcher` has given `mask`.

        The first is in flight by the time that the rest is used. So where it is one of a few words or digits, the
        forecast goes on with the fixed text behind any one of them.
        """
        before = self._tokenizer.decode_bytes(recent)
        key_end = before.rfind(b'":', 0, -1)
        # What a reply writes after a comma or a colon, where the grammar leaves the space to it.
        guess = b" " if key_end < 0 or before[key_end + 2 : key_end + 3] == b" " else b'"'
        # Looking for forced bytes changes a matcher's later masks, so it is done on copies.
        text = self._fixed_text(walk := matcher.deep_copy(), before, guess)
        if len(tokens := self._tokens_of(text)) > 1 or (word := self._word_in(mask.tobytes())) is None:
            return tokens
        if text:
            walk = matcher.deep_copy()
        walk.consume_token(word)
        later = self._tokens_of(self._fixed_text(walk, b"", guess))
        return [UNKNOWN, *later] if later else tokens

    def _fixed_text(self, walk: LLMatcher, before: bytes, guess: bytes) -> bytes:
        text = b""
        while True:
            forced = walk.compute_ff_bytes()
            self._too_long |= len(forced) > _MOST_FORCED_BYTES
            text += forced
            if _SPECIAL in forced or len(text) >= _MOST_BYTES or not (text or before).endswith((b",", b":")):
                return text.partition(_SPECIAL)[0][:_MOST_BYTES]
            onward = self._tokenizer.greedy_tokenize((forced + guess).decode(errors="ignore"))
            if walk.try_consume_tokens(onward) < len(onward):
                return text
            text += guess

    def _tokenize(self, text: bytes) -> list[int]:
        """As the model has seen such text, which llguidance's masks do not insist on."""
        tokens = self._tokenizer.tokenize_bytes(text)[: 1 + MAX_DRAFTS]
        return tokens if max(tokens, default=0) < self._vocab else []

    def _longest_word(self, mask: bytes) -> int | None:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0].tolist()
        texts = {token: self._tokenizer.decode_bytes([token]) for token in allowed}
        words = [token for token, text in texts.items() if text[-1:].isalnum()]
        return max(words, key=lambda token: len(texts[token]), default=None)
