"""The numbers of a body. Their ranges are the engine's, which checks them unless a gateway reads them first."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from engine.protocol.checks import RANGES

_MOST_TOKENS = RANGES["max_tokens"][1]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _unlimited(value: Any) -> Any:
    return None if _not_boolean(value) == -1 else value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
# Bounded here, since the router reads it before the engine has checked it. -1 is llama.cpp's word for no limit.
_Count = Annotated[int, Field(ge=0, le=_MOST_TOKENS)]
_Positive = Annotated[int, Field(ge=1, le=_MOST_TOKENS)]
TokenLimit = Annotated[_Count | None, BeforeValidator(_unlimited, json_schema_input_type=_Count | Literal[-1])]
ReplyLimit = Annotated[_Positive | None, BeforeValidator(_unlimited, json_schema_input_type=_Positive | Literal[-1])]
Number = Annotated[float, BeforeValidator(_not_boolean)]
