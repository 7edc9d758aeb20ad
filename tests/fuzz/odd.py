"""Odd values, and ways to spoil sound input with them."""

import copy
import json

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCALE = max(1, settings().max_examples // 100)


def seeded(examples):
    return settings(
        max_examples=examples * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def nested(depth, key=None):
    value = 0
    for _ in range(depth):
        value = {key: value} if key else [value]
    return value


TEXTS = [
    *[
        "",
        " ",
        "\0",
        "\n",
        "\ud800",
        "\udc00a",
        "\ufeff",
        "\u2028",
        "é🙂",
        "a" * 3000,
        "1",
        "true",
        "{{ 7 * 7 }}",
        "%s",
    ],
    *[
        "<|im_end|>",
        "<|endoftext|>",
        "<image>",
        "<think>",
        "</think>",
        "<tool_call>",
        "<",
        "data:",
        "data:,%",
        "(",
        "\\",
    ],
    *['"\\ud800"', '{"a": "\\ud800"}', '{"\\udc00": NaN}', '{"a": 1e999}', "[" * 2000, '{"$ref": "#"}', "null"],
]
NUMBERS = [0, 1, -1, 2, 2**31, 2**32, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5, -0.0, 1e308, 5e-324, 1e-40]
VALUES = [
    *TEXTS,
    *NUMBERS,
    *[None, True, False, float("nan"), float("inf"), [], {}, [[]], [None], [{}], {"": ""}, {"type": []}],
    *[nested(90), nested(190), nested(300), nested(90, "a"), nested(190, "properties")],
]
values = st.sampled_from(VALUES)
texts = st.sampled_from(TEXTS) | st.text(max_size=20)

_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
_BOUNDS = [
    "minimum",
    "maximum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "minProperties",
]
_REFERENCES = ["#", "#/$defs/a", "#/properties/a", "#/allOf/0", "#/nowhere", "#/items", "urn:other"]
patterns = st.lists(
    st.sampled_from(
        [*"ab.*+?|()^$/\n\0é", "{0}", "{3,}", "{99999999999}", r"\d", r"\p{L}", r"[^\s\S]", "(?i)", "(a|b)"]
    ),
    max_size=5,
).map("".join)
_keywords = st.one_of(
    st.tuples(st.just("type"), st.sampled_from(_TYPES)),
    st.tuples(st.just("$ref"), st.sampled_from(_REFERENCES)),
    st.tuples(st.sampled_from(_BOUNDS), st.sampled_from(NUMBERS)),
    st.tuples(st.just("pattern"), patterns),
    st.tuples(st.just("required"), st.just(["a"])),
    st.tuples(st.sampled_from(["const", "enum", "format", "$id", "x-guidance"]), values),
)


def _around(inner):
    holders = st.one_of(
        st.tuples(st.sampled_from(["items", "additionalProperties", "not"]), inner),
        st.tuples(st.sampled_from(["properties", "$defs"]), st.fixed_dictionaries({"a": inner})),
        st.tuples(st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"]), st.lists(inner, max_size=2)),
    )
    return st.lists(holders | _keywords, min_size=1, max_size=3).map(dict)


json_schemas = st.recursive(st.lists(_keywords, max_size=3).map(dict), _around, max_leaves=4)
_symbols = ['"a"', '""', "start", "root", "x", "X", "|", "*", "?", "{2,}", "/b*/", "[a-z]", "<[0]>", "<[9999999]>", "}"]
_rule = st.lists(st.sampled_from(_symbols), max_size=4).map(" ".join)
grammars = st.builds(
    str.format, st.sampled_from(["start: {}\nx: {}", "start: {}\nX: {}", "root ::= {}\nx ::= {}"]), _rule, _rule
)


def _places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from _places(inner)


@st.composite
def spoiled(draw, sound):
    """JSON's values, with one of them left out or replaced by an odd one, at any depth."""
    whole = copy.deepcopy(draw(sound))
    places = list(_places(whole))
    holder, key = places[draw(st.integers(0, 9999)) % len(places)]
    if draw(st.integers(0, 7)) == 7:
        del holder[key]
    else:
        holder[key] = draw(st.sampled_from(TEXTS) | values if isinstance(holder[key], str) else values)
    return whole


@st.composite
def spliced(draw, sound, insertions):
    """Bytes, of which up to three short runs are replaced."""
    data = draw(sound)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(insertions) + data[at + draw(st.integers(0, 4)) :]
    return data


def dumped(value, encoding="utf-8"):
    return json.dumps(value).encode(encoding)
