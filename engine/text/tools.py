"""A request's tools, and how they get into the prompt whatever the model's template does with them."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from engine.errors import RequestError
from engine.text.reply import CALL_CLOSE, CALL_OPEN, CallStyle
from engine.text.template import ChatTemplate, Json

NAME = re.compile(r"[\w.:/-]{1,128}")
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "minProperties"}
_INSTRUCTIONS = (
    "You can call the functions below. Each is described by one line of JSON.\n\n{tools}\n\n"
    "To call a function, write its name and its arguments in exactly this form:\n"
    '{open}\n{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}\n{close}'
)


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[Json]:
    """Checked copies, without null fields, in the order of keys that the client chose."""
    if tools is not None and not isinstance(tools, list | tuple):
        raise RequestError("tools must be a list", "tools")
    result: dict[str, Json] = {}
    for index, tool in enumerate(tools or ()):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type") not in (None, "function"):
            raise RequestError(f'tools[{index}] must be {{"type": "function", "function": {{...}}}}', "tools")
        function = {key: value for key, value in function.items() if value is not None}
        name, parameters = function.get("name"), function.get("parameters", {})
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise RequestError(f"tools[{index}].function.name must be 1 to 128 letters, digits or _-.:/", "tools")
        if name in result:
            raise RequestError(f"two tools are named {name}; give each its own name", "tools")
        if not isinstance(parameters, dict) or parameters.get("type") not in (None, "object"):
            raise RequestError(f"the parameters of {name} must be a JSON Schema of type object", "tools")
        result[name] = {key: value for key, value in tool.items() if value is not None} | {"function": function}
    return list(result.values())


def chosen_tools(tools: Sequence[Json], choice: str | Mapping[str, Any] | None) -> tuple[list[Json], str]:
    """The functions that the reply may call, and whether the choice is none, auto, required or named."""
    functions = [tool["function"] for tool in tools]
    if choice == "none" or (choice in (None, "auto") and not tools):
        return [], "none"
    if not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    if choice in (None, "auto", "required"):
        return functions, "required" if choice == "required" else "auto"
    named = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(named, Mapping):
        raise RequestError(
            'tool_choice must be none, auto, required or {"type": "function", "function": {"name": ...}}', "tool_choice"
        )
    if chosen := [function for function in functions if function["name"] == named.get("name")]:
        return chosen, "named"
    raise RequestError(f"tool_choice names {named.get('name')!r}, which is not among the tools", "tool_choice")


def arguments_schema(function: Json) -> str:
    """The text of the JSON Schema that a forced call's arguments follow."""
    parameters = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    declared, required = parameters.get("properties"), parameters.get("required", [])
    listed = isinstance(declared, dict) and isinstance(required, list) and all(str(n) in declared for n in required)
    if listed and not parameters.keys() & _OPEN_ENDED:
        parameters["additionalProperties"] = False  # a function takes no argument that it does not declare
    return json.dumps(parameters, ensure_ascii=False)


def fit_to_template(
    template: ChatTemplate, messages: list[Json], tools: list[Json]
) -> tuple[list[Json], list[Json], CallStyle]:
    """The messages and tools to render so that none is lost, and the style in which the model will call."""
    style = _native_style(template, bool(tools))
    if style:
        return _one_call_a_turn(messages) if style == "bare" else messages, tools, style
    messages = _calls_as_text(messages)
    if tools:
        lines = "\n".join(_dumped(tool["function"]) for tool in tools)
        text = _INSTRUCTIONS.format(tools=lines, open=CALL_OPEN, close=CALL_CLOSE)
        first, *rest = messages
        if first["role"] == "system":
            messages = [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        elif _shows_system(template):
            messages = [{"role": "system", "content": text}, *messages]
        else:
            messages = [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return messages, [], "tagged"


@lru_cache(maxsize=16)
def _native_style(template: ChatTemplate, with_tools: bool) -> CallStyle | None:
    """Render a trial call and see what comes out: a template's source says little about what it does."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "trial", "description": "trial-tool", "parameters": parameters}}
    call = {"type": "function", "id": "123456789", "function": {"name": "trial", "arguments": {"x": 1}}}
    messages: list[Json] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "trial-result", "name": "trial", "tool_call_id": call["id"]},
    ]
    text = _attempt(template, messages, [tool] if with_tools else [])
    if "trial-result" not in text or (with_tools and "trial-tool" not in text):
        return None
    dense = "".join(text.split())
    if CALL_OPEN + '{"name":"trial","arguments":{"x":1}}' in dense:
        return "tagged"
    return "bare" if '{"name":"trial","parameters":{"x":1}}' in dense else None


@lru_cache(maxsize=16)
def _shows_system(template: ChatTemplate) -> bool:
    messages = [{"role": "system", "content": "trial-system"}, {"role": "user", "content": "?"}]
    return "trial-system" in _attempt(template, messages, [])


def _attempt(template: ChatTemplate, messages: list[Json], tools: list[Json]) -> str:
    try:
        return template.render(messages, tools)
    except RequestError:
        return ""


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Llama 3's template refuses several calls in a message, and drops any text beside a call."""
    result: list[Json] = []
    pending: list[Json] = []  # each goes in just before its result

    def release(count: int) -> None:
        result.extend({"role": "assistant", "content": "", "tool_calls": [call]} for call in pending[:count])
        del pending[:count]

    for message in messages:
        if message["role"] == "tool":
            pending.sort(key=lambda call: call.get("id") != message.get("tool_call_id"))
        release(1 if message["role"] == "tool" else len(pending))
        pending += message.get("tool_calls", [])
        if message["content"] or "tool_calls" not in message:
            result.append({key: value for key, value in message.items() if key != "tool_calls"})
    release(len(pending))
    return result


def _calls_as_text(messages: list[Json]) -> list[Json]:
    """Results become one user turn, since many templates insist that user and assistant alternate."""
    result: list[Json] = []
    after_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        elif "tool_calls" in message:
            calls = [f"{CALL_OPEN}\n{_dumped(call['function'])}\n{CALL_CLOSE}" for call in message["tool_calls"]]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join([text, *calls] if text else calls)
        if after_result and message["role"] == "user":
            result[-1]["content"] += "\n" + message["content"]
        else:
            result.append(message)
        after_result = role == "tool"
    return result


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
