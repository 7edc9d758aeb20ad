"""The masks after drafts, and the drafts that a grammar offers, without a model."""

import json
import random
from contextlib import closing

import numpy as np
import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from engine.checkpoint.hub import locate
from engine.constraints import limits
from engine.constraints.grammar import GrammarCompiler
from engine.constraints.masks import Forward, fill_masks
from engine.constraints.translation import matcher_of
from engine.protocol.layout import MAX_DRAFTS, mask_words
from engine.protocol.request import Grammar
from tests.engine.constraints.test_grammar import END, MODEL, SCHEMAS, VOCAB, tokens_of

FIELDS = {"name": {"type": "string"}, "is_known": {"type": "boolean"}, "home_town": {"type": "string"}}
RECORD = Grammar(
    "json", json.dumps({"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False})
)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(locate(MODEL, weights=False) / "tokenizer.json"))


@pytest.fixture(scope="module")
def compiler():
    with closing(GrammarCompiler(locate(MODEL, weights=False) / "tokenizer.json", VOCAB, [END])) as compiler:
        yield compiler


def started(compiler, grammar, tokens=()):
    constraint = compiler.compile(grammar).start()
    for token in tokens:
        constraint.advance(token)
    return constraint


def trusted(constraint):
    constraint.position.trust = 99
    return constraint


def masks_of(constraint, drafts=()):
    """Returns None for a row that has to sit the step out. The grammar gets all the time that it needs."""
    masks = np.zeros((1 + len(drafts), mask_words(VOCAB)), np.int32)
    forward = Forward(1, 0, lambda: constraint.grammar.wait_for_masks([constraint.position], 60))
    errors, late = fill_masks([constraint], masks, forward, [drafts])
    return errors.get(0) or (None if late else masks)


@pytest.mark.parametrize(
    "grammar",
    [
        *(Grammar("json", json.dumps(schema)) for schema in SCHEMAS[:6]),
        Grammar("grammar", 'start: word "!" word\nword[max_tokens=3]: /[a-z ]+/'),  # it cannot roll back
        Grammar("grammar", 'start: "a" (<|im_start|> | "b") "fixed" <|im_start|> /[0-9]{3}/'),
    ],
    ids=lambda grammar: grammar.kind,
)
def test_the_mask_after_drafts_is_the_mask_after_the_same_tokens(compiler, grammar):
    draw, plain, tokens, expected = random.Random(0), started(compiler, grammar), [], []
    while len(tokens) < 30 and tokens[-1:] != [END]:
        expected.append(masks_of(plain)[0])
        plain.advance(token := draw.choice(tokens_of(expected[-1])))
        tokens.append(token)
    drafting, at = started(compiler, grammar), 0
    while at < len(tokens):
        right = tokens[at : min(at + draw.randrange(5), len(tokens) - 1)]
        wrong = draw.choice([draw.choice(tokens_of(expected[at + len(right)])), draw.randrange(VOCAB), END])
        masks = masks_of(drafting, [*right, wrong, draw.randrange(VOCAB)])
        assert np.array_equal(masks[: 1 + len(right)], expected[at : at + 1 + len(right)])
        assert masks.any(axis=1).all()
        for token in tokens[at : (at := at + 1 + len(right))]:
            drafting.advance(token)


def test_the_masks_that_a_process_keeps_are_those_that_llguidance_gives(compiler):
    names = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 2, "maxItems": 3}
    grammar, draw = Grammar("json", json.dumps(names)), random.Random(0)
    text = (locate(MODEL, weights=False) / "tokenizer.json").read_text()
    start = matcher_of(grammar, LLTokenizer(text, eos_token=END, slices=[]))
    for _ in range(12):
        constraint, oracle = started(compiler, grammar), start.deep_copy()
        while not oracle.is_stopped():
            mask = masks_of(constraint)
            assert tokens_of(mask) == tokens_of(np.frombuffer(oracle.compute_bitmask(), np.int32))
            constraint.advance(token := draw.choice(tokens_of(mask)))
            oracle.consume_token(token)


def test_rows_take_their_lines_in_turn_and_nothing_is_masked_after_an_illegal_draft(compiler, tokenizer):
    a, b, c = map(tokenizer.token_to_id, "abc")
    first, second = (started(compiler, Grammar("regex", "a[0-9]|b[A-B]")) for _ in range(2))
    masks = np.zeros((8, mask_words(VOCAB)), np.int32)
    forward = Forward(3, 0, lambda: first.grammar.wait_for_masks([first.position, second.position], 60))
    assert fill_masks([first, None, second], masks, forward, [[a, c, a], [c], [b]]) == ({}, [])
    assert [len(tokens_of(mask)) for mask in masks] == [2, 10, VOCAB, VOCAB, VOCAB, VOCAB, 2, 2]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar("grammar", 'start: /[0-9]{30}/ ("y" | "x" /[^\\s\\S]/)'), "no token can follow"),
        (Grammar("regex", "[0-9]{30}(y|x" + "a?b?" * 30_000 + ")"), "for one token"),
    ],
    ids=["dead end", "limit"],
)
def test_a_draft_whose_mask_fails_costs_a_step_and_fails_only_a_reply_that_takes_it(
    compiler, tokenizer, monkeypatch, grammar, cause
):
    monkeypatch.setattr(limits, "MASK_SECONDS", 0.05)
    one, x, y = map(tokenizer.token_to_id, "1xy")
    constraint = started(compiler, grammar, [one] * 29)
    assert masks_of(constraint, [one, x]) is None and not constraint.takes_drafts
    assert len(tokens_of(masks_of(constraint))) == 10
    for token in one, y:
        constraint.advance(token)
    assert tokens_of(masks_of(constraint)) == [END]
    assert cause in masks_of(started(compiler, grammar, [one] * 30 + [x]))


@pytest.mark.parametrize(
    ("written", "in_flight", "forecast"),
    [
        ("", '{"', 'name": "'),
        ('{"name": "Ada",', ' "', 'is_known": '),
        ('{"name":"Ada","is_known":true,', '"', 'home_town":"'),
        ('{"name": "Ada", "is_known":', " true", ', "home_town": "'),
        ('{"name": "Ada,', " born", ""),
    ],
)
def test_fixed_text_is_forecast_in_the_replys_own_style(compiler, tokenizer, written, in_flight, forecast):
    constraint = trusted(started(compiler, RECORD, tokenizer.encode(written).ids))
    masks_of(constraint)
    assert tokenizer.decode(drafts := constraint.forecast(1)) == forecast
    constraint.advance(*tokenizer.encode(in_flight).ids)
    assert list(constraint.forecast(0)) == list(drafts)


def test_a_forecast_goes_on_behind_the_drafts_that_can_be_kept_and_ends_when_the_reply_leaves_it(compiler, tokenizer):
    tokens = tokenizer.encode(text := " ".join(map(str, range(20)))).ids
    constraint = trusted(started(compiler, Grammar("regex", text + "|" + text + "!")))
    masks_of(constraint, tokens[:3])
    assert constraint.forecast(4) == tokens[4 : 4 + MAX_DRAFTS]
    masks_of(constraint, [tokens[0], END, END])
    assert constraint.forecast(4) == tokens[2 : 2 + MAX_DRAFTS]
    constraint = started(compiler, RECORD)
    masks_of(constraint)
    constraint.advance(tokenizer.token_to_id("{"))
    assert not constraint.forecast(0)


@pytest.mark.parametrize("follows", [True, False])
def test_a_reply_gets_longer_forecasts_if_it_follows_them_and_few_if_not(compiler, tokenizer, follows):
    constraint, offers = started(compiler, Grammar("regex", " hello" * 100)), []
    masks_of(constraint)
    for _ in range(5 if follows else 60):
        offers.append(len(drafts := constraint.forecast(0)))
        masks = masks_of(constraint, drafts)
        for token in (
            drafts[:-1] if follows else [min(tokens_of(masks[0]), key=lambda each: len(tokenizer.decode([each])))]
        ):
            constraint.advance(token)
        masks_of(constraint)
    assert offers[0] < MAX_DRAFTS == offers[-1] if follows else 0 < sum(offers) < 20


def test_a_forecast_past_a_limit_fails_no_reply(compiler, tokenizer, monkeypatch):
    monkeypatch.setattr(limits, "MASK_SECONDS", 0.05)
    constraint = started(compiler, Grammar("regex", "7{100000000}"))
    assert tokens_of(masks_of(constraint)) == [tokenizer.token_to_id("7")] and not constraint.forecast(1)
