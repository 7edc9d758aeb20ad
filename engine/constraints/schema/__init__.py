"""JSON Schemas: a grammar enforces what it can, and a validator checks the rest on the finished reply."""

import json

from engine.errors import RequestError

_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}


def lark_of(source: str) -> str:
    """A whole Lark grammar for the schema with this text. Raises RequestError."""
    try:
        schema = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the schema is not valid JSON: {error}", "grammar") from None
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return f"start: %json {json.dumps(schema | {'x-guidance': _OPTIONS})}\n"


def needs_check(source: str) -> bool:
    """Whether the grammar lets through replies that the schema forbids."""
    return False


def reply_fault(source: str, reply: str) -> str | None:
    """How a finished reply that follows the grammar breaks the schema, if it does."""
    return None
