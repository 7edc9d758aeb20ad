"""The JSON of one tool call, read as models really write it."""

import json
from typing import Any


def parsed(text: str, *, strict: bool = False) -> dict[str, Any] | None:
    """The object that `text` is. Unless `strict`, its strings may hold raw newlines and tabs."""
    try:
        value = json.loads(text, strict=strict, parse_constant=int)  # int() refuses NaN and Infinity, as JSON does
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def arguments_of(call: dict[str, Any] | None) -> dict[str, Any] | None:
    """Models mix up the two keys, leave out empty arguments, and sometimes put the JSON in a string."""
    arguments = (call or {}).get("arguments", (call or {}).get("parameters"))
    if isinstance(arguments, str):
        return parsed(arguments)
    return {} if arguments is None else arguments if isinstance(arguments, dict) else None


def as_written(call: str, written: str) -> str | None:
    """The call's arguments, in the model's own spelling if `written` is their JSON. None if JSON cannot hold them."""
    try:
        arguments = arguments_of(parsed(call))
        if arguments is None:
            return None
        return written if parsed(written, strict=True) == arguments else json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        return None
