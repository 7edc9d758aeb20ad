"""Compiles JSON Schemas, regular expressions and grammars, through llguidance."""

import json
import random
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from engine.constraints.matching import CompiledGrammar, GrammarConstraint, brief
from engine.errors import RequestError
from engine.layout import mask_words
from engine.request import Grammar

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_GBNF_CHARACTERS = 32 * 1024  # it is translated in Python, which holds the GIL
MAX_SCHEMA_KEYS = 4000  # compiling takes time in the square of an object's optional properties
CACHED_GRAMMARS = 64

_TRIAL_TOKENS = 24
_STACK_BYTES, _STACK_LOCK = 512 * 2**20, threading.Lock()
_GBNF, _KEY = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE), re.compile(r'"\s*:')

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


class GrammarCompiler:
    """Compiles for one tokenizer. Any thread may call it; the slow parts release the GIL."""

    def __init__(self, tokenizer_json: Path, vocab: int, end_tokens: Sequence[int]) -> None:
        self._cache: OrderedDict[Grammar, CompiledGrammar] = OrderedDict()
        self._lock = threading.Lock()
        self._tokenizer, self._refusal = None, "it names no end token"
        try:
            if end_tokens:
                text = tokenizer_json.read_text(encoding="utf-8-sig")
                self._tokenizer = llguidance.LLTokenizer(
                    text, n_vocab=vocab, eos_token=list(end_tokens), slices=_SLICES
                )
        except (OSError, ValueError) as error:
            self._refusal = f"its tokenizer cannot be read for that: {brief(str(error))}"

    def check(self, grammar: Grammar) -> None:
        """Raise RequestError if the grammar is invalid, unsupported or too large."""
        self.compile(grammar)

    def cached(self, grammar: Grammar) -> CompiledGrammar | None:
        """Quick enough for the loop's thread."""
        with self._lock:
            if not (compiled := self._cache.pop(grammar, None)) or compiled.spoiled:
                return None
            self._cache[grammar] = compiled
            return compiled

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        if not (compiled := self.cached(grammar)):
            compiled = _on_a_deep_stack(partial(self._build, grammar))
            with self._lock:
                self._cache[grammar] = compiled
                if len(self._cache) > CACHED_GRAMMARS:
                    self._cache.popitem(last=False)
        return compiled

    def _build(self, grammar: Grammar) -> CompiledGrammar:
        if self._tokenizer is None:
            raise RequestError(f"this model cannot give structured output: {self._refusal}", "grammar")
        name, source = _NAMES[grammar.kind], grammar.source
        gbnf = grammar.kind == "grammar" and len(source) > MAX_GBNF_CHARACTERS and _GBNF.search(source)
        if len(source) > (most := MAX_GBNF_CHARACTERS if gbnf else MAX_GRAMMAR_CHARACTERS):
            raise RequestError(f"the {name} has {len(source):,} characters but may have {most:,}", "grammar")
        if (keys := len(_KEY.findall(source))) > MAX_SCHEMA_KEYS:
            raise RequestError(f"the {name} has {keys:,} JSON keys but may have {MAX_SCHEMA_KEYS:,}", "grammar")
        try:
            matcher = LLMatcher(self._tokenizer, _translated(grammar), log_level=0, limits=_LIMITS)
        except Exception as error:  # llguidance's GBNF reader raises plain Exception
            raise RequestError(f"the {name} is invalid: {brief(str(error))}", "grammar") from None
        compiled = CompiledGrammar(matcher, self._tokenizer.vocab_size)
        if failure := brief(matcher.get_error()) or _trial(compiled.start(), self._tokenizer):
            raise RequestError(f"the {name} cannot be used: {failure}", "grammar")
        return compiled


def _trial(constraint: GrammarConstraint, tokenizer: llguidance.LLTokenizer) -> str | None:
    """A grammar that allows nothing, or is too complex, fails only once it is followed."""
    mask, draw = np.zeros(mask_words(tokenizer.vocab_size), np.int32), random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        if failure := constraint.fill(mask):
            return failure
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)
        allowed[tokenizer.eos_tokens] = False
        if not len(tokens := allowed.nonzero()[0]):
            break
        constraint.advance(int(tokens[draw.randrange(len(tokens))]))
    return None


def _on_a_deep_stack(build: Callable[[], CompiledGrammar]) -> CompiledGrammar:
    """llguidance recurses along references, and an overflow of its stack would end the process."""
    with ThreadPoolExecutor(1, "degas-grammar") as thread:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return future.result()


def _translated(grammar: Grammar) -> str:
    if grammar.kind == "json":
        definition = LLMatcher.grammar_from_json_schema(grammar.source, overrides=JSON_OPTIONS)
        lark = "start: %json " + json.dumps(json.loads(definition)["grammars"][0]["json_schema"])
    elif grammar.kind == "regex":
        lark = f"start: /{llguidance.regex_to_lark(grammar.source, 'd')}/"
    else:
        lark = any_to_lark(grammar.source)
    # Forcing would tokenize fixed text, and turn a literal that spells a special token into that token.
    return lark + '\n%llguidance {"no_forcing": true}\n'
