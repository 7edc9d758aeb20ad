"""Gets every message, call and tool into the prompt, whatever the model's template does with them.

A template's source says little about what it does. So each conversation is first rendered with a mark in every part.
If a mark is missing or the template refuses, the same thing is said in another way until all are there.
"""

import json
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from engine.errors import RequestError
from engine.text.reply import CALL_CLOSE, CALL_OPEN, CallStyle
from engine.text.template import ChatTemplate, Json
from engine.text.turns import MENDS, calls_as_text, one_call_a_turn

_INSTRUCTIONS = (
    "You can call the functions below. Each is described by one line of JSON.\n\n{tools}\n\n"
    "To call a function, write its name and its arguments in exactly this form:\n"
    '{open}\n{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}\n{close}'
)
_MARK = str(10**11 + secrets.randbelow(10**11))  # this passes through any filter of a template
_MARKS = re.compile(rf"_{_MARK}(\d{{7}})")

Render = Callable[[list[Json], list[Json]], str]  # of messages and tools; raises RequestError


class Fitted(NamedTuple):
    messages: list[Json]
    tools: list[Json]  # for the template to show
    style: CallStyle  # in which the model will call


def fit(template: ChatTemplate, messages: list[Json], tools: list[Json], render: Render) -> Fitted:
    """What to render so that nothing is lost. Raises RequestError if there is no such thing."""
    trial = _Trial(messages, tools, render)
    for way in _ways(template, bool(tools), bool(tools) or any(map(_about_calls, messages))):
        real, marked = way(messages, tools), way(trial.messages, trial.tools)
        lost = trial.lost(marked)
        for mend in MENDS:
            if not lost:
                break
            mended = marked._replace(messages=mend(marked.messages))
            if mended != marked and (fewer := trial.lost(mended)) < lost:
                real, marked, lost = real._replace(messages=mend(real.messages)), mended, fewer
        if not lost:
            return real
    raise trial.errors[0]


class _Trial:
    """A copy of a conversation in which each text, call and tool ends in a mark of its own."""

    def __init__(self, messages: list[Json], tools: list[Json], render: Render) -> None:
        self.errors: list[RequestError] = []
        self._render = render
        self._places: list[str] = []
        self.messages = [self._message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        self.tools = [self._named(tool, f"tools[{index}]") for index, tool in enumerate(tools)]

    def lost(self, marked: Fitted) -> int:
        """How many parts the template leaves out. A refusal is worse than any number."""
        try:
            found = set(map(int, _MARKS.findall(self._render(marked.messages, marked.tools))))
        except RequestError as error:
            if error.code:  # too long, however it is said
                raise
            self.errors.append(RequestError(_MARKS.sub("", str(error)), error.field))
            return sys.maxsize
        missing = [place for number, place in enumerate(self._places) if number not in found]
        if missing:
            complaint = f"the model's chat template leaves {missing[0]} out of the prompt; put it in a user's message"
            self.errors.append(RequestError(complaint, "messages"))
        return len(missing)

    def _message(self, message: Json, place: str) -> Json:
        if message["content"].strip():
            message = message | {"content": message["content"] + self._mark(place)}
        if "tool_calls" in message:
            message = message | {"tool_calls": [self._named(call, place) for call in message["tool_calls"]]}
        return message

    def _named(self, holder: Json, place: str) -> Json:
        return holder | {"function": holder["function"] | {"name": holder["function"]["name"] + self._mark(place)}}

    def _mark(self, place: str) -> str:
        self._places.append(place)
        return f"_{_MARK}{len(self._places) - 1:07}"


def _about_calls(message: Json) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _ways(template: ChatTemplate, tools: bool, calls: bool) -> Iterator[Callable[[list[Json], list[Json]], Fitted]]:
    """The ways to show tools and calls, from the one that the model knows best."""
    if calls and (style := _native_style(template, tools)):
        yield partial(_native, style)
        if tools:
            yield lambda messages, tools: _native(style, messages, list(map(_completed, tools)))
    yield _described


def _native(style: CallStyle, messages: list[Json], tools: list[Json]) -> Fitted:
    return Fitted(one_call_a_turn(messages) if style == "bare" else messages, tools, style)


def _described(messages: list[Json], tools: list[Json]) -> Fitted:
    first, *rest = messages = calls_as_text(messages)
    if tools:
        lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(tools=lines, open=CALL_OPEN, close=CALL_CLOSE)
        if first["role"] == "system":
            messages = [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        else:
            messages = [{"role": "system", "content": text}, *messages]
    return Fitted(messages, [], "tagged")


def _completed(tool: Json) -> Json:
    """With all that the API leaves optional and templates such as Hermes's rely on."""
    function = tool["function"]
    parameters = _without_null({"type": "object", "properties": {}} | function.get("parameters", {}))
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def _without_null(schema: Any) -> Any:
    """Says `nullable`, as OpenAPI does, in place of the type null."""
    if not isinstance(schema, dict):
        return schema
    result, given = dict(schema), schema.get("type")
    if given == "null":
        del result["type"]
        result["const"] = None
    elif isinstance(given, list) and "null" in given:
        others = [kind for kind in given if kind != "null"]
        result |= {"type": others[0] if len(others) == 1 else others, "nullable": True}
    if isinstance(properties := schema.get("properties"), dict):
        result["properties"] = {name: _without_null(each) for name, each in properties.items()}
    return result | {key: _without_null(schema[key]) for key in ("items", "additionalProperties") if key in schema}


@lru_cache(maxsize=16)
def _native_style(template: ChatTemplate, with_tools: bool) -> CallStyle | None:
    """Render a trial call and see what comes out."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "trial", "description": "trial-tool", "parameters": parameters}}
    call = {"type": "function", "id": "123456789", "function": {"name": "trial", "arguments": {"x": 1}}}
    messages: list[Json] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "trial-result", "name": "trial", "tool_call_id": call["id"]},
    ]
    try:
        text = template.render(messages, [tool] if with_tools else [])
    except RequestError:
        return None
    if "trial-result" not in text or (with_tools and "trial-tool" not in text):
        return None
    dense = "".join(text.split())
    if CALL_OPEN + '{"name":"trial","arguments":{"x":1}}' in dense:
        return "tagged"
    return "bare" if '{"name":"trial","parameters":{"x":1}}' in dense else None
