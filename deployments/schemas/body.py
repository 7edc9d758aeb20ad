"""What all request bodies share: null means absent, unknown fields are ignored, and refused ones are named."""

import codecs
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from engine.errors import RequestError
from engine.request import RANGES

MAX_BODY_BYTES = 32 * 2**20
MAX_VALUES = 2**21  # each takes up to a hundred bytes once it is parsed
MAX_DEPTH = 200  # the parser's own
MAX_FIELDS = 1024  # in one of the API's own objects

_Item = TypeVar("_Item")
# An error for each of a million wrong items would stall the gateway.
Items = Annotated[list[_Item], Field(fail_fast=True)]


def few(data: Any) -> Any:
    if isinstance(data, dict) and len(data) > MAX_FIELDS:
        raise ValueError(f"the object has {len(data):,} keys but may have {MAX_FIELDS:,}")
    return data


class Refusal(NamedTuple):
    advice: str
    harmless: tuple[Any, ...] = ()  # values that ask for nothing


def _complete(schema: dict[str, Any], kind: type["Part"]) -> None:
    """Add to a JSON Schema what pydantic does not see: the engine's ranges, nulls, and the refused fields."""
    fields, null = schema["properties"], {"type": "null"}
    for name, field in fields.items():
        field.pop("title", None)
        shapes = field.pop("anyOf", None) or [{key: field.pop(key) for key in list(field) if key != "default"}]
        for shape in shapes:
            shape.update({key: shape.pop(own) for own, key in (("ge", "minimum"), ("le", "maximum")) if own in shape})
            if name in RANGES and shape.get("type") in ("integer", "number"):
                shape.setdefault("minimum", RANGES[name][0])
                shape.setdefault("maximum", RANGES[name][1])
        if name not in schema.get("required", ()) and null not in shapes:
            shapes.append(null)
        field.update({"anyOf": shapes} if shapes[1:] else shapes[0])
    for name, (advice, harmless) in kind.refused.items():
        fields[name] = {"enum": [None, *harmless], "description": f"Not supported; {advice}."}


class Part(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, json_schema_extra=_complete)

    refused: ClassVar[dict[str, Refusal]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return (
            {name: value for name, value in few(data).items() if value is not None} if isinstance(data, dict) else data
        )


class Body(Part):
    model: str | None = None  # may be left out when the server has only one


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], raw: bytes) -> AnyBody:
    """Raises RequestError, naming the field at fault."""
    if len(raw) > MAX_VALUES and (marks := len(raw) - len(raw.translate(None, b",:[{"))) > MAX_VALUES:
        many = f"{marks:,} commas, colons and opening brackets"
        raise RequestError(f"the request's JSON has {many} but may have {MAX_VALUES:,}; split the request")
    try:
        data = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError(f"the request's JSON is nested more than {MAX_DEPTH} levels deep; flatten it") from None
        raise RequestError(f"the request's body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("the request's body must be a JSON object")
    for name in kind.refused.keys() & data.keys():
        if data[name] is not None and data[name] not in kind.refused[name].harmless:
            raise RequestError(f"{name} is not supported; {kind.refused[name].advice}", name)
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        first = invalid.errors(include_url=False, include_input=False)[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
        cause = first["msg"].removeprefix("Value error, ")
        raise RequestError(f"{place}: {cause}" if place else cause, place or None) from None
