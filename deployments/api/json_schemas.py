"""The JSON Schemas of the fields that a gateway passes on as they are. The replica checks those, in engine.text."""

from typing import Any

from pydantic import WithJsonSchema

from engine.text.conversation import DETAILS, MAX_CALLS, ROLES
from engine.text.tools import NAME

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NULL: Schema = {"type": "null"}


def _object(required: Schema, **optional: Schema) -> Schema:
    nullable = {name: _either(shape, _NULL) for name, shape in optional.items()}
    return {"type": "object", "properties": required | nullable, "required": list(required)}


def _list(item: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": item, **bounds}


def _either(*shapes: Schema) -> Schema:
    return {"anyOf": list(shapes)}


_URL = _TEXT | {"description": "A data URL, or an http(s) URL on a host in --allowed-media-domains."}
_IMAGE = _object({"url": _URL}, detail={"enum": list(DETAILS)})
_PART = _either(
    _object({"type": {"const": "text"}, "text": _TEXT}),
    _object({"type": {"const": "image_url"}, "image_url": _either(_IMAGE, _URL)}),
    _object({"type": {"const": "refusal"}, "refusal": _TEXT}),
    _object({"type": {"enum": ["thinking", "reasoning", "redacted_thinking"]}}, thinking=_TEXT, text=_TEXT),
)
_CALL = _object({"function": _object({"name": _TEXT}, arguments=_either(_TEXT, {"type": "object"}))}, id=_TEXT)
_NAME = _TEXT | {"pattern": f"^{NAME.pattern}$"}
_FUNCTION = {"const": "function"}
_TOKENS = _list({"type": "integer", "minimum": 0}, minItems=1)

URL = WithJsonSchema(_URL)
MESSAGE = WithJsonSchema(
    _object(
        {"role": {"enum": list(ROLES)}},
        content=_either(_TEXT, _list(_PART)),
        name=_TEXT,
        reasoning_content=_TEXT,
        tool_calls=_list(_CALL, maxItems=MAX_CALLS),
        tool_call_id=_TEXT,
    )
)
TOOL = WithJsonSchema(
    _object({"function": _object({"name": _NAME}, description=_TEXT, parameters={"type": "object"})}, type=_FUNCTION)
)
TOOL_CHOICE = WithJsonSchema(
    _either({"enum": ["none", "auto", "required"]}, _object({"function": _object({"name": _NAME})}, type=_FUNCTION))
)
PROMPT = WithJsonSchema(_either(_TEXT, _TOKENS, _list(_TEXT, minItems=1), _list(_TOKENS, minItems=1)))
SPATIAL_REF = WithJsonSchema(
    _either(*(_list({"type": "number", "minimum": 0, "maximum": 1}, minItems=n, maxItems=n) for n in (2, 4)))
)
