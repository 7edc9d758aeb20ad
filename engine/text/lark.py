"""The grammar of a whole chat reply, in llguidance's Lark: thinking, then tool calls or a formatted answer."""

import json
from collections.abc import Mapping, Sequence

from engine.protocol.composed import Composed, Part
from engine.protocol.request import Grammar
from engine.text.reply import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, ReplyFormat
from engine.text.template import Json
from engine.text.tools import arguments_schema


def reply_grammar(
    format: ReplyFormat, functions: Sequence[Json], answer: Grammar | None, added_tokens: Mapping[str, int]
) -> Grammar | None:
    """`answer` is what the caller asked of the content. It gives way to calls, and does not bind the thinking."""
    if not format.constrained and (not answer or (not functions and format.thinking == "never")):
        return answer

    def tag(text: str) -> str:
        return f"<[{added_tokens[text]}]>" if text in added_tokens else json.dumps(text)

    rules, parts, starts = {}, [], []
    if answer and not format.constrained:
        parts.append(Part("answer", answer))
        starts.append("answer")
    if functions:
        key, bodies = "arguments" if format.style == "tagged" else "parameters", []
        for index, function in enumerate(functions):
            name, rule = function["name"], f"arguments_{index}"
            parts.append(Part(rule, Grammar("json", arguments_schema(function)), name))
            bodies.append(f'"{{" {_string("name")} /: ?/ {_string(name)} /, ?/ {_string(key)} /: ?/ {rule} "}}"')
        starts.append("calls")
        if format.style == "tagged":
            rules["call"], between = rf'{tag(CALL_OPEN)} "\n" body "\n" {tag(CALL_CLOSE)}', r"/\n\n?/"
        else:
            marker = f"{tag('<|python_tag|>')}? " if "<|python_tag|>" in added_tokens else ""
            rules["call"], between = f"{marker}body", '"; "'
        rules |= {"body": " | ".join(bodies), "calls": f"call ({between} call)*" if format.parallel else "call"}
        if format.constrained and format.parallel and format.style == "tagged":
            # A model that wants to go on in prose would be forced into call after call. So it may begin a word,
            # at which the parser ends the reply.
            rules["calls"] += rf" ({between} /[^<\s][^<\n]{{0,15}}/?)?"
    start = "(" + " | ".join(starts) + ")"

    if format.thinking != "never":
        if THINK_CLOSE in added_tokens:  # spelled out, the tag would end the thinking for the parser alone
            rules["THOUGHT"] = r"/(?s:.*)/ & ~/(?s:.*)<\/think>(?s:.*)/"
            rules["thought"] = f"THOUGHT {tag(THINK_CLOSE)}"
        else:
            rules["thought[lazy]"] = r"/(?s:.*)<\/think>/"
        thought = r"thought /\n\n?/"
        start = f"{thought} {start}" if format.thinking == "begun" else f"({tag(THINK_OPEN)} {thought})? {start}"
    source = "".join(f"{name}: {rule}\n" for name, rule in ({"start": start} | rules).items())
    return Composed("grammar", source, tuple(parts))


def _string(text: str) -> str:
    """The literal for a JSON string with this text."""
    return json.dumps(json.dumps(text, ensure_ascii=False), ensure_ascii=False)
