"""JSON Schemas, regular expressions and grammars, through llguidance."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from engine.errors import RequestError
from engine.request import Grammar

MAX_GRAMMAR_CHARACTERS = 256 * 1024
CACHED_GRAMMARS = 64

# One space may follow a comma or a colon, as models like to write it. Nothing else can pad a reply.
JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
# Sets of tokens that llguidance can allow in one go. Its own have two lengths; more make the masks near the end
# of a bounded string a quarter cheaper.
_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_STRING}{{1,{most}}}" for most in (4, 6, 8, 10, 14, 20, 30)), f"{_STRING}+"]
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_NAMES = {"json": "JSON schema", "regex": "regular expression", "grammar": "grammar"}


class GrammarConstraint:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows at the next mask

    def fill(self, mask: NDArray[np.int32]) -> str | None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            return f"the grammar cannot go on: {_brief(self._matcher.get_error())}"
        return None


class GrammarCompiler:
    """Compiles for one tokenizer. Any thread may call it; the slow parts release the GIL."""

    def __init__(self, tokenizer_json: Path, vocab: int, end_tokens: Sequence[int]) -> None:
        self._cache: OrderedDict[Grammar, LLMatcher] = OrderedDict()
        self._lock = threading.Lock()
        self._tokenizer, self._refusal = None, "it names no end token"
        try:
            if end_tokens:
                text = tokenizer_json.read_text(encoding="utf-8-sig")
                self._tokenizer = llguidance.LLTokenizer(
                    text, n_vocab=vocab, eos_token=list(end_tokens), slices=_SLICES
                )
        except (OSError, ValueError) as error:
            self._refusal = f"its tokenizer cannot be read for that: {_brief(str(error))}"

    def check(self, grammar: Grammar) -> None:
        """Raise RequestError if the grammar is invalid, unsupported or too large."""
        self._matcher(grammar)

    def compile(self, grammar: Grammar) -> GrammarConstraint:
        return GrammarConstraint(self._matcher(grammar).deep_copy())

    def _matcher(self, grammar: Grammar) -> LLMatcher:
        with self._lock:
            if grammar in self._cache:
                self._cache.move_to_end(grammar)
                return self._cache[grammar]
        matcher = self._build(grammar)
        with self._lock:
            self._cache[grammar] = matcher
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return matcher

    def _build(self, grammar: Grammar) -> LLMatcher:
        if self._tokenizer is None:
            raise RequestError(f"this model cannot give structured output: {self._refusal}", "grammar")
        name = _NAMES[grammar.kind]
        if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"the {name} has {len(grammar.source):,} characters but may have {MAX_GRAMMAR_CHARACTERS:,}", "grammar"
            )
        try:
            matcher = LLMatcher(self._tokenizer, _translated(grammar), log_level=0, limits=_LIMITS)
        except Exception as error:  # llguidance's GBNF reader raises plain Exception
            raise RequestError(f"the {name} is invalid: {_brief(str(error))}", "grammar") from None
        matcher.compute_bitmask()  # a grammar that allows nothing, or is too complex, fails only here
        if matcher.is_error():
            raise RequestError(f"the {name} cannot be used: {_brief(matcher.get_error())}", "grammar")
        return matcher


def _translated(grammar: Grammar) -> str:
    if grammar.kind == "json":
        definition = LLMatcher.grammar_from_json_schema(grammar.source, overrides=JSON_OPTIONS)
        lark = "start: %json " + json.dumps(json.loads(definition)["grammars"][0]["json_schema"])
    elif grammar.kind == "regex":
        lark = f"start: /{llguidance.regex_to_lark(grammar.source, 'd')}/"
    else:
        lark = any_to_lark(grammar.source)
    # Forcing would tokenize fixed text, and turn a literal that spells a special token into that token.
    return LLMatcher.grammar_from_lark(lark + '\n%llguidance {"no_forcing": true}\n')


def _brief(message: str) -> str:
    return " ".join(message.split())[:400]
