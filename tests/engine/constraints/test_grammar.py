import json
import random
import re
import subprocess
import sys
from contextlib import closing
from itertools import accumulate, chain, count, repeat
from unittest.mock import Mock

import jsonschema
import llguidance
import numpy as np
import pytest
from tokenizers import Tokenizer

from engine.config import EngineConfig
from engine.constraints import grammar as grammar_module
from engine.constraints import masks, matching
from engine.constraints.allowed import AllowedTokens
from engine.constraints.grammar import MAX_GRAMMAR_CHARACTERS, GrammarCompiler
from engine.constraints.masks import MaskFiller
from engine.errors import RequestError
from engine.layout import mask_words
from engine.models.hub import locate
from engine.pipeline.startup import start
from engine.request import Grammar, Request, SamplingParams
from tests.engine.scenarios import play_together

MODEL, VOCAB, END = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152, 2


@pytest.fixture(scope="module")
def tokenizer_json():
    return locate(MODEL, weights=False) / "tokenizer.json"


@pytest.fixture(scope="module")
def tokenizer(tokenizer_json):
    return Tokenizer.from_file(str(tokenizer_json))


@pytest.fixture(scope="module")
def compiler(tokenizer_json):
    return GrammarCompiler(tokenizer_json, VOCAB, [END])


def random_schema(draw, depth=2):
    low = draw.randint(-50, 50)
    leaves = [
        {"type": "boolean"},
        {"type": ["integer", "null"], "minimum": low, "maximum": low + draw.randint(0, 500)},
        {"type": "integer", "multipleOf": 5, "minimum": 0, "exclusiveMaximum": 200},
        {"type": "number", "minimum": low, "maximum": low + 0.5},
        {"type": "string", "minLength": 1, "maxLength": draw.randint(1, 12)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        {"type": "string", "format": "date"},
        {"enum": draw.sample(["red", 'say "hi"', "naïve 😀", "<|im_end|>", 3, None, [1]], 3)},
        {"const": "fixed\n"},
        {"$ref": "#/$defs/point"},
    ]
    kind = draw.choice(["object", "object", "array", "anyOf", "leaf"] if depth else ["leaf"])
    if kind == "leaf":
        return draw.choice(leaves)
    children = [random_schema(draw, depth - 1) for _ in range(draw.randint(1, 3))]
    if kind == "array":
        return {"type": "array", "items": children[0], "minItems": draw.randint(0, 1), "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": children}
    properties = dict(zip(draw.sample(["id", "größe", "a b", "type", "x/y"], len(children)), children, strict=True))
    required = [name for name in properties if draw.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


POINT = {"type": "array", "prefixItems": [{"enum": [0, 1]}, {"type": "boolean"}], "items": False, "minItems": 2}
SCHEMAS = [random_schema(random.Random(seed)) | {"$defs": {"point": POINT}} for seed in range(200)]


# The simulated device takes any token that its mask allows, so it goes where a trained model would not.
@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_every_reply_that_stops_validates_against_its_schema(tokenizer, device):
    prompt = tokenizer.encode("An example in JSON:\n").ids
    grammars = [Grammar("json", json.dumps(schema)) for schema in SCHEMAS]
    params = [SamplingParams(max_tokens=64, seed=seed, grammar=grammar) for seed, grammar in enumerate(grammars)]
    with closing(start(EngineConfig(MODEL, device=device))) as loop:
        replies = play_together(loop, *(Request(id, prompt, each) for id, each in enumerate(params)))
    assert [reply.error for reply in replies.values() if reply.error] == []
    stopped = {id: reply for id, reply in replies.items() if reply.reason == "stop"}
    assert len(stopped) >= 170
    for id, reply in stopped.items():
        text = tokenizer.decode(reply.tokens[:-1])
        jsonschema.validate(json.loads(text), SCHEMAS[id], format_checker=jsonschema.FormatChecker([]))


def walk(compiler, grammar, choose, steps=40):
    """The tokens that come of letting `choose` pick among the allowed ones."""
    constraint, mask, tokens = compiler.compile(grammar).start(), np.zeros(mask_words(VOCAB), np.int32), []
    while len(tokens) < steps:
        assert constraint.fill(mask) is None
        if (token := choose(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist())) == END:
            break
        constraint.advance(token)
        tokens.append(token)
    return tokens


@pytest.mark.parametrize("extra", [{}, {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": r"\s+"}}])
def test_a_model_cannot_pad_json_with_whitespace(compiler, tokenizer, extra):
    def blankest(allowed):
        return min(allowed, key=lambda token: len(tokenizer.decode([token]).strip()))

    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2} | extra
    assert tokenizer.decode(walk(compiler, Grammar("json", json.dumps(schema)), blankest)) in (
        "[null, null]",
        "[null,null]",
    )


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar("regex", r"(yes|no)\d"),
        Grammar("grammar", 'start: ("yes" | "no") /[0-9]/'),
        Grammar("grammar", 'root ::= ("yes" | "no") [0-9]'),
    ],
)
def test_regex_lark_and_gbnf_each_hold_a_reply_to_their_language(compiler, tokenizer, grammar):
    for seed in range(10):
        assert re.fullmatch(r"(yes|no)[0-9]", tokenizer.decode(walk(compiler, grammar, random.Random(seed).choice)))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar("json", "{"), "JSON schema is invalid"),
        (Grammar("json", '{"type": "array", "uniqueItems": true}'), "uniqueItems"),
        (Grammar("json", '{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}'), "uniqueItems"),
        (Grammar("json", '{"$ref": "#/$defs/missing"}'), "missing"),
        (Grammar("json", '{"$ref": "other.json"}'), "other.json"),
        (Grammar("json", '{"type": "integer", "minimum": 2, "maximum": 1}'), "minimum"),
        (Grammar("json", '{"items":' * 3000 + "{}" + "}" * 3000), "recursion"),
        (Grammar("regex", "(a"), "unclosed"),
        (Grammar("regex", r"(a)\1"), "backreference"),
        (Grammar("regex", "a" * (MAX_GRAMMAR_CHARACTERS + 1)), "may have"),
        (Grammar("regex", "\ud800"), "surrogate"),
        (Grammar("grammar", "start: missing"), "missing"),
        (Grammar("grammar", "start: " + "(" * 20_000 + '"a"' + ")" * 20_000), "grammar"),
        (Grammar("grammar", "root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000), "grammar"),
        (Grammar("grammar", "root ::= " + "(" * 9000 + '"a"' + ")" * 9000), "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_a_grammar_that_cannot_be_used_is_refused_with_its_cause(compiler, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        compiler.check(grammar)


def test_compiled_grammars_are_kept_within_a_bound(compiler, monkeypatch):
    built, build = [], compiler._build
    monkeypatch.setattr(compiler, "_build", lambda grammar: (built.append(grammar.source), build(grammar))[1])
    monkeypatch.setattr(grammar_module, "CACHED_GRAMMARS", 2)
    compiler._cache.clear()
    for source in "abacab":
        compiler.compile(Grammar("regex", source))
    assert built == list("abcb")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar("json", json.dumps({"properties": {str(at): {} for at in range(12_000)}})), "may have 4,000"),
        (Grammar("grammar", "root ::= " + " | ".join(f'"{at}"' for at in range(20_000))), "may have 32,768"),
    ],
    ids=["properties", "gbnf"],
)
def test_a_grammar_that_would_stall_other_streams_is_refused_before_it_runs(compiler, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        compiler.check(grammar)


def test_a_grammar_whose_masks_stay_slow_is_refused_but_one_slow_mask_is_forgiven(compiler, monkeypatch):
    def masks_take(*seconds):
        ticks = accumulate(chain.from_iterable((0, each) for each in chain(seconds, repeat(seconds[-1]))))
        monkeypatch.setattr(matching, "thread_time", lambda: next(ticks))

    masks_take(0.15, 0.003)
    compiler.check(Grammar("regex", "[a-y]+"))
    masks_take(0.033)
    with pytest.raises(RequestError, match="masks take over 10 ms"):
        compiler.check(Grammar("regex", "[a-x]+"))


def test_long_chains_of_references_do_not_overflow_the_stack(tokenizer_json):
    """In a process of its own, which an overflow would end."""
    code = """if True:
        import json, sys
        from pathlib import Path
        import numpy as np
        from engine.constraints.grammar import GrammarCompiler
        from llguidance import LLExecutor
        from engine.errors import RequestError
        from engine.request import Grammar

        links = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}]} for at in range(1300)} | {"1300": {}}
        grammars = [Grammar("json", json.dumps({"$ref": "#/$defs/0", "$defs": links}))]
        for name, link in [("r", "{}"), ("T", "{}"), ("T", '"a" {}?')]:
            rules = [f"{name}{at}: " + link.format(f"{name}{at + 1}") for at in range(12_000)]
            grammars.append(Grammar("grammar", "\\n".join([f"start: {name}0", *rules, f'{name}12000: "a"'])))
        compiler = GrammarCompiler(Path(sys.argv[1]), 49152, [2])
        for grammar in grammars:
            try:
                replies, masks = [compiler.compile(grammar).start() for _ in range(3)], np.zeros((2, 1536), np.int32)
                matchers = [(replies[line].matcher, line) for line in range(2)]
                LLExecutor(2).unsafe_compute_mask_ptr(matchers, masks.ctypes.data, 4 * 1536, 2)  # on small stacks
                print(replies[2].fill(masks[0]))
            except RequestError as error:
                print("refused", error)
    """
    lines = subprocess.check_output([sys.executable, "-c", code, tokenizer_json], text=True).splitlines()
    assert len(lines) == 4 and lines[:3] == ["None"] * 3


def test_masks_filled_side_by_side_equal_those_filled_in_turn_and_a_failure_stays_on_its_line(compiler):
    def constraints():
        found = [compiler.compile(Grammar("regex", f"[a-{chr(98 + line % 5)}]+")).start() for line in range(12)]
        found[3].advance(END + 20)  # not a letter
        return [*found, None, AllowedTokens([7], VOCAB)]

    together, in_turn = (np.zeros((16, mask_words(VOCAB)), np.int32) for _ in range(2))
    filler = MaskFiller(parallel=True)
    filler._threads = 2
    errors = filler.fill(constraints(), together)
    assert filler._executor and errors == MaskFiller(parallel=False).fill(constraints(), in_turn)
    assert list(errors) == [3] and np.array_equal(together, in_turn) and (together[[3, 12]] == -1).all()


def ways_of_filling(constraints, steps):
    """For each step, whether it went to llguidance's threads."""
    filler, lines, ways = MaskFiller(parallel=True), np.zeros((len(constraints), mask_words(VOCAB)), np.int32), []
    filler._threads, filler._executor = 2, Mock(wraps=llguidance.LLExecutor(2))
    for _ in range(steps):
        filler._executor.reset_mock()
        assert not filler.fill(constraints, lines)
        ways.append(filler._executor.unsafe_compute_mask_ptr.called)
    return ways


def test_the_masks_of_one_grammar_are_filled_in_turn_since_they_share_its_lock(compiler):
    assert ways_of_filling([compiler.compile(Grammar("regex", "a+")).start() for _ in range(12)], 1) == [False]


def test_after_a_slow_step_masks_are_timed_one_by_one_and_then_go_side_by_side_again(compiler, monkeypatch):
    monkeypatch.setattr(masks, "perf_counter", count().__next__)
    constraints = [compiler.compile(Grammar("regex", letter + "+")).start() for letter in "ab" * 6]
    assert ways_of_filling(constraints, 10) == [True, *[False] * 8, True]


def test_a_lexer_that_earlier_replies_have_outgrown_fails_no_later_request(tokenizer, compiler, monkeypatch):
    monkeypatch.setattr(
        grammar_module, "_LIMITS", llguidance.LLParserLimits(max_lexer_states=3000, verbose_errors=False)
    )
    grammar, draw = Grammar("regex", "[ab]*a[ab]{20}c"), random.Random(0)
    mask, letters = np.zeros(mask_words(VOCAB), np.int32), [tokenizer.token_to_id(each) for each in "ab"]

    def error_of_a_reply():
        constraint = compiler.compile(grammar).start()
        for _ in range(20):
            constraint.advance(draw.choice(letters))
            if error := constraint.fill(mask):
                return error

    first = compiler.compile(grammar)
    error = next(filter(None, (error_of_a_reply() for _ in range(1000))))
    assert re.fullmatch(r"the grammar cannot go on: .*too many states: \d+ >= 3000", error)
    assert first.start().fill(mask), "copies no longer share their lexer"
    assert error_of_a_reply() is None
