"""The grammar of a whole chat reply, in llguidance's Lark: thinking, then tool calls or a formatted answer."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from engine.constraints.grammar import JSON_OPTIONS, MAX_GBNF_CHARACTERS, MAX_GRAMMAR_CHARACTERS
from engine.errors import RequestError
from engine.request import Grammar
from engine.text.reply import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, ReplyFormat
from engine.text.template import Json

_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "minProperties"}


def reply_grammar(
    format: ReplyFormat, functions: Sequence[Json], answer: Grammar | None, added_tokens: Mapping[str, int]
) -> Grammar | None:
    """`answer` is what the caller asked of the content. It gives way to calls, and does not bind the thinking."""
    if not format.constrained and (not answer or (not functions and format.thinking == "never")):
        return answer

    def tag(text: str) -> str:
        return f"<[{added_tokens[text]}]>" if text in added_tokens else json.dumps(text)

    rules = {}
    if answer and not format.constrained:
        rules["answer"] = _embedded(answer)
    if functions:
        key = "arguments" if format.style == "tagged" else "parameters"
        calls = [_call_schema(function, key, index) for index, function in enumerate(functions)]
        body = _json({"anyOf": calls})
        if format.style == "tagged":
            rules["call"], between = rf'{tag(CALL_OPEN)} "\n" body "\n" {tag(CALL_CLOSE)}', r"/\n\n?/"
        else:
            marker = f"{tag('<|python_tag|>')}? " if "<|python_tag|>" in added_tokens else ""
            rules["call"], between = f"{marker}body", '"; "'
        rules |= {"body": body, "calls": f"call ({between} call)*" if format.parallel else "call"}
        if format.constrained and format.parallel and format.style == "tagged":
            # A model that wants to go on in prose would be forced into call after call. So it may begin a word,
            # at which the parser ends the reply.
            rules["calls"] += rf" ({between} /[^<\s][^<\n]{{0,15}}/?)?"
    start = "(" + " | ".join(name for name in ("answer", "calls") if name in rules) + ")"

    if format.thinking != "never":
        if THINK_CLOSE in added_tokens:  # spelled out, the tag would end the thinking for the parser alone
            rules["THOUGHT"] = r"/(?s:.*)/ & ~/(?s:.*)<\/think>(?s:.*)/"
            rules["thought"] = f"THOUGHT {tag(THINK_CLOSE)}"
        else:
            rules["thought[lazy]"] = r"/(?s:.*)<\/think>/"
        thought = r"thought /\n\n?/"
        start = f"{thought} {start}" if format.thinking == "begun" else f"({tag(THINK_OPEN)} {thought})? {start}"
    return Grammar("grammar", "".join(f"{name}: {rule}\n" for name, rule in ({"start": start} | rules).items()))


def _call_schema(function: Json, key: str, index: int) -> Json:
    parameters = function.get("parameters") or {"properties": {}}
    # With an id of its own, a `$ref` to `#/$defs/...` still points into this schema.
    parameters = {"$id": f"urn:function:{index}", **parameters, "type": "object"}
    declared, required = parameters.get("properties"), parameters.get("required", [])
    listed = isinstance(declared, dict) and isinstance(required, list) and all(str(n) in declared for n in required)
    if listed and not parameters.keys() & _OPEN_ENDED:
        parameters["additionalProperties"] = False  # a function takes no argument that it does not declare
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, key: parameters},
        "required": ["name", key],
        "additionalProperties": False,
    }


def _embedded(grammar: Grammar) -> str:
    gbnf = grammar.kind == "grammar" and "::=" in grammar.source
    if (size := len(grammar.source)) > (most := MAX_GBNF_CHARACTERS if gbnf else MAX_GRAMMAR_CHARACTERS):
        raise RequestError(f"the constraint has {size:,} characters but may have {most:,}", "grammar")
    if grammar.kind == "json":
        try:
            schema = json.loads(grammar.source)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not valid JSON: {error}", "grammar") from None
        return _json(schema if isinstance(schema, dict) else {"allOf": [schema]})
    if grammar.kind == "regex":
        return f"/{regex_to_lark(grammar.source, 'd')}/"
    try:
        return f"%lark {{\n{any_to_lark(grammar.source)}\n}}"
    except Exception as error:  # the converter raises nothing more specific
        raise RequestError(f"the grammar is neither Lark nor GBNF: {error}", "grammar") from None


def _json(schema: dict[str, Any]) -> str:
    """All schemas of one grammar need the same spacing, or llguidance commits to the first at its `{`."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})
