import json
import random
import re
import string
from contextlib import closing

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from engine.checkpoint.hub import locate
from engine.config import EngineConfig
from engine.constraints import grammar as grammar_module
from engine.constraints.grammar import GrammarCompiler
from engine.constraints.limits import MAX_GRAMMAR_CHARACTERS
from engine.core.startup import start
from engine.errors import RequestError
from engine.protocol.composed import Composed, Part
from engine.protocol.layout import mask_words
from engine.protocol.request import Grammar, Request, SamplingParams
from tests.counts import usually
from tests.engine.scenarios import byte_tokenizer, play_together

MODEL, VOCAB, END = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152, 2


@pytest.fixture(scope="module")
def tokenizer_json():
    return locate(MODEL, weights=False) / "tokenizer.json"


@pytest.fixture(scope="module")
def tokenizer(tokenizer_json):
    return Tokenizer.from_file(str(tokenizer_json))


@pytest.fixture(scope="module")
def compiler(tokenizer_json):
    with closing(GrammarCompiler(tokenizer_json, VOCAB, [END])) as compiler:
        yield compiler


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
    schemas = usually(SCHEMAS[:70], full=SCHEMAS) if device == "cpu" else SCHEMAS
    grammars = [Grammar("json", json.dumps(schema)) for schema in schemas]
    params = [SamplingParams(max_tokens=64, seed=seed, grammar=grammar) for seed, grammar in enumerate(grammars)]
    with closing(start(EngineConfig(MODEL, device=device))) as core:
        replies = play_together(core, *(Request(id, prompt, each) for id, each in enumerate(params)))
    assert [reply.error for reply in replies.values() if reply.error] == []
    stopped = {id: reply for id, reply in replies.items() if reply.reason == "stop"}
    assert len(stopped) >= 0.85 * len(schemas)
    for id, reply in stopped.items():
        text = tokenizer.decode(reply.tokens[:-1])
        jsonschema.validate(json.loads(text), SCHEMAS[id], format_checker=jsonschema.FormatChecker([]))


def tokens_of(mask):
    return np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()


def walk(compiler, grammar, choose, steps=40):
    """The tokens that come of letting `choose` pick among the allowed ones."""
    constraint, mask, tokens = compiler.compile(grammar).start(), np.zeros(mask_words(VOCAB), np.int32), []
    while len(tokens) < steps:
        assert constraint.fill(mask) is None
        if (token := choose(tokens_of(mask))) == END:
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


def composed(grammar, function=None):
    return Composed("grammar", 'start: "secret" inner\n', (Part("inner", grammar, function),))


@pytest.mark.parametrize("wrap", [lambda grammar: grammar, composed], ids=["alone", "composed"])
@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar("json", "{"), "JSON.*line 1 column 2"),
        (Grammar("json", '{"$ref": "#/$defs/missing"}'), "missing"),
        (Grammar("regex", "(a"), "^the regular expression is invalid: unclosed group$"),
        (Grammar("regex", r"(a)\1"), "backreference"),
        (Grammar("regex", r"a\b"), "word boundaries"),
        (Grammar("regex", r"[^\s\S]"), "no token can follow"),
        (Grammar("regex", "a" * (MAX_GRAMMAR_CHARACTERS + 1)), "has 262,145 characters but may have 262,144"),
        (Grammar("regex", "\ud800"), "surrogate"),
        (Grammar("grammar", 'start: "\ud800"'), "surrogate"),
        (Grammar("grammar", "start: a\na: missing"), '^the grammar is invalid in line 2: unknown name: "missing"$'),
        (Grammar("grammar", "root ::= missing"), "GBNF.*missing"),
        (Grammar("grammar", "start: " + "(" * 20_000 + '"a"' + ")" * 20_000), "deeply"),
        (Grammar("grammar", "root ::= " + "(" * 9000 + '"a"' + ")" * 9000), "deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_a_grammar_that_cannot_be_used_is_refused_in_its_callers_terms(compiler, wrap, grammar, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        compiler.check(wrap(grammar))
    assert not re.search(r"secret|inner|start: /|%|lexer|Bias|verbose|\d \|", str(caught.value))


def test_a_fault_in_a_tools_schema_names_the_tool(compiler):
    with pytest.raises(RequestError, match=r"^the parameters of search: "):
        compiler.check(composed(Grammar("json", '{"$ref": "#/$defs/missing"}'), "search"))


@pytest.mark.parametrize("rule", ["start:", "root ::="])
def test_a_long_run_of_blank_lines_costs_a_grammar_nothing(compiler, tokenizer, rule):
    grammar = Grammar("grammar", "\n" * 120_000 + f'{rule} "a"' + "\n" * 120_000)
    assert tokenizer.decode(walk(compiler, grammar, min)) == "a"


def test_compiled_grammars_are_kept_within_a_count_and_a_size(compiler, monkeypatch):
    def first_compiled(sources):
        found = [compiler.compile(Grammar("regex", source)) for source in sources]
        return [found.index(each) for each in found]

    monkeypatch.setattr(grammar_module, "CACHED_GRAMMARS", 2)
    assert first_compiled("abacab") == [0, 1, 0, 3, 0, 5]
    monkeypatch.setattr(grammar_module, "CACHED_BYTES", 0)
    assert first_compiled("xx") == [0, 1]


@pytest.mark.parametrize("name", ["r", "T"])
def test_a_long_chain_of_references_compiles(compiler, tokenizer, name):
    rules = [f"{name}{at}: {name}{at + 1}" for at in range(12_000)]
    grammar = Grammar("grammar", "\n".join([f"start: {name}0", *rules, f'{name}12000: "a"']))
    assert tokenizer.decode(walk(compiler, grammar, min)) == "a"


def test_a_counted_repeat_of_words_can_be_followed(compiler, tokenizer):
    tokens = tokenizer.encode(" ".join(["The café by the harbour opens before sunrise"] * 6)).ids
    upcoming, comma = iter([*tokens, END]), tokenizer.token_to_id(",")

    def next_token(allowed):
        token = next(upcoming)
        assert token in allowed and comma not in allowed
        return token

    assert walk(compiler, Grammar("regex", r"(\w+\s?){1,500}"), next_token, steps=100) == tokens


def test_replies_that_use_up_their_shared_lexer_all_go_on(compiler, tokenizer):
    grammar, draw = compiler.compile(Grammar("regex", ".*[aeiou].{30}!")), random.Random(0)
    replies, mask, processes = [grammar.start() for _ in range(24)], np.zeros(mask_words(VOCAB), np.int32), set()
    texts, end = [""] * len(replies), tokenizer.token_to_id("!")
    words = [token for word, token in sorted(tokenizer.get_vocab().items()) if word.isascii() and word.isalpha()]
    while len(processes) < 2:
        for index, reply in enumerate(replies):
            assert reply.fill(mask) is None
            reply.advance(token := draw.choice(words))
            texts[index] += tokenizer.decode([token])
        processes.add(grammar._process)
        assert len(texts[0]) < 1000, "the lexer was never used up"
    for reply, text in zip(replies, texts, strict=True):  # the new process knows where each one is
        reply.advance(end)
        assert reply.fill(mask) is None
        assert (END in tokens_of(mask)) == bool(re.fullmatch(".*[aeiou].{30}", text))


def test_tokens_that_the_tokenizer_has_and_the_model_lacks_are_never_allowed(tmp_path):
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    vocab = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.add_tokens([f"word{at}" for at in range(40)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with closing(GrammarCompiler(tmp_path / "tokenizer.json", vocab, [vocab - 1])) as compiler:
        masks = np.zeros((2, mask_words(vocab)), np.int32)
        assert compiler.compile(Grammar("regex", "[a-z0-9]+")).start().fill(masks[0]) is None
        assert "".join(map(tokenizer.id_to_token, tokens_of(masks))) == string.digits + string.ascii_lowercase
        with pytest.raises(RequestError, match="no token can follow"):
            compiler.check(Grammar("grammar", "start: <pad>"))
