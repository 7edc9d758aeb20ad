"""What the benchmark's requests ask for, beyond their random prompts."""

import json
from collections.abc import Callable
from typing import Any

from engine.request import Grammar, SamplingParams


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _list_of(item: Any, fewest: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": fewest, "maxItems": most}


# Strings are bounded, since random weights would rarely close one. That makes their masks dearer, not cheaper.
_NAME, _SENTENCE = ({"type": "string", "maxLength": most} for most in (24, 120))
_COUNT = {"type": "integer", "minimum": 0, "maximum": 9999}
_PRICE = {"type": "number", "minimum": 0, "maximum": 1000}
_DATE = {"type": "string", "format": "date"}
_SCHEMAS = [
    _record(name=_NAME, born=_DATE, active={"type": "boolean"}, bio=_SENTENCE, skills=_list_of(_NAME, 3, 6)),
    _record(customer=_NAME, issued=_DATE, lines=_list_of(_record(item=_NAME, count=_COUNT, price=_PRICE), 2, 4)),
    _record(sentiment={"enum": ["positive", "neutral", "negative"]}, reasons=_list_of(_SENTENCE, 2, 4)),
    _record(objects=_list_of(_record(label=_NAME, box=_list_of(_COUNT, 4, 4)), 2, 4)),
]
_GRAMMARS = [Grammar("json", json.dumps(schema)) for schema in _SCHEMAS]


def _text(number: int) -> SamplingParams:
    return SamplingParams(temperature=0.7, top_p=0.9, seed=number, ignore_eos=True)


def _json(number: int) -> SamplingParams:
    return SamplingParams(temperature=0.7, top_p=0.9, seed=number, grammar=_GRAMMARS[number % len(_GRAMMARS)])


WORKLOADS: dict[str, Callable[[int], SamplingParams]] = {"text": _text, "json": _json}
