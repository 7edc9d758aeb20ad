"""Places with equal keys have equal masks. The oracle is llguidance, with tokens that reach far beyond a string."""

import json
import random

import pytest
from llguidance import LLTokenizer, TokenizerWrapper

from engine.constraints.schema.outline import start_of
from engine.constraints.translation import matcher_and_outline
from engine.errors import RequestError
from engine.protocol.request import Grammar
from tests.counts import usually

_PIECES = ["ab", "abc", "üü", "\\n", '\\"', "\\\\", "\\u0041", '"}', '"]', '",', '"]}', '"}]', '"},', '"],', '"}}']
_PIECES += ['","', '","a"', '","b"', '","c"', '","x"', '"},{"', '","","', '",""]', '":"', '{"a":', "[[", "{[", ",}"]


class Pieces:
    tokens = (*(bytes([byte]) for byte in range(255)), *(each.encode() for each in _PIECES), b"\xff<end>")
    eos_token_id, bos_token_id = len(tokens) - 1, None

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


TOKENIZER = LLTokenizer(TokenizerWrapper(Pieces()))
LIKELY = {*b'abcx"{}[],:1\\\xc3\xbc', *range(255, len(Pieces.tokens))}
SHORT = {"type": "string", "maxLength": 3}


def random_schema(draw, depth):
    if not depth:
        odd = [{"minLength": 2}, {"maxLength": 5}, {"pattern": "^(a.|b)"}, {"not": {"const": "ab"}}]
        unions = [{"anyOf": [SHORT, other]} for other in ({"type": "null"}, {"const": "abcabc"}, {"pattern": "^x+$"})]
        return draw.choice([*[SHORT] * 5, *(SHORT | each for each in odd), *unions, {"type": "boolean"}])
    inner = [random_schema(draw, draw.randrange(depth)) for _ in range(3)]
    if (kind := draw.random()) < 0.15:
        return {"anyOf": [random_schema(draw, depth), random_schema(draw, depth)]}
    if kind < 0.5:
        extras = {"minItems": 2, "maxItems": 3, "prefixItems": inner[1:], "contains": inner[1], "uniqueItems": True}
        found = {"type": "array", "items": inner[0]}
    else:
        extras = {"minProperties": 2, "maxProperties": 2, "additionalProperties": SHORT, "required": ["b"]}
        extras["if"] = {"properties": {"a": {"const": "a"}}}
        found = {"type": "object", "properties": dict(zip("abc", inner, strict=True)), "additionalProperties": False}
        found["then"] = {"required": ["c"]}
    return found | {name: value for name, value in extras.items() if draw.random() < 0.3}


def repeats(schema, draw, walks=25):
    """How often a key came again. Each time, so did its mask."""
    start, outline = matcher_and_outline(Grammar("json", json.dumps(schema)), TOKENIZER)
    masks, count = {}, 0
    for _ in range(walks if outline else 0):
        matcher, place, text = start.deep_copy(), start_of(outline), b""
        while len(text) < 70 and not matcher.is_stopped():
            mask = matcher.compute_logit_bias()
            if key := place.key():
                count += key in masks
                assert masks.setdefault(key, (mask, text))[0] == mask, f"{schema}: {masks[key][1]} and {text}"
            token = draw.choice([each for each in LIKELY if mask[each]] or [mask.index(200)])
            matcher.consume_token(token)
            place, text = place.after(piece := TOKENIZER.decode_bytes([token])), text + piece
    return count


def test_equal_keys_have_equal_masks():
    counts = []
    for seed in range(usually(60, full=1500)):
        draw = random.Random(seed)
        try:
            counts.append(repeats(random_schema(draw, draw.randint(1, 3)), draw))
        except RequestError as error:
            assert "no value can fit" in str(error)
    assert sum(map(bool, counts)) > len(counts) / 3


@pytest.mark.parametrize(
    "schema",
    [
        SHORT,
        {"type": "array", "items": {"anyOf": [SHORT, {"type": "null"}]}},
        {"type": "array", "items": {"anyOf": [SHORT, {"$ref": "#"}]}},
        {"type": "object", "properties": {"a": SHORT, "b": SHORT}, "required": ["a", "b"]},
    ],
)
def test_an_ordinary_bounded_string_has_keys(schema):
    assert repeats(schema, random.Random(0)) > 10
