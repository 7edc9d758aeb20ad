"""Other ways to say one conversation, for templates that drop or refuse a part of it. None changes its input."""

import json
from collections.abc import Callable
from itertools import takewhile

from engine.text.reply import CALL_CLOSE, CALL_OPEN
from engine.text.template import Json


def opening_system_joined(messages: list[Json]) -> list[Json]:
    count = _opening(messages)
    return [*_joined(messages[:count], "system"), *messages[count:]]


def later_system_as_user(messages: list[Json]) -> list[Json]:
    """It keeps its place, so what came before it stays a cached prefix."""
    count = _opening(messages)
    return [*_joined(messages[:count], "system"), *system_as_user(messages[count:])]


def system_as_user(messages: list[Json]) -> list[Json]:
    return _joined([each | {"role": "user"} if each["role"] == "system" else each for each in messages], "user")


def neighbours_joined(messages: list[Json]) -> list[Json]:
    return _joined(messages, "system", "user", "assistant")


def text_before_calls(messages: list[Json]) -> list[Json]:
    """What the assistant said beside its calls becomes a turn of its own."""
    result = []
    for message in messages:
        if message["content"].strip() and "tool_calls" in message:
            result += [_without_calls(message), _calling(message["tool_calls"])]
        else:
            result.append(message)
    return result


# The mildest first.
MENDS: list[Callable[[list[Json]], list[Json]]] = [
    opening_system_joined,
    later_system_as_user,
    system_as_user,
    text_before_calls,
    neighbours_joined,
    lambda messages: neighbours_joined(system_as_user(messages)),  # a template may refuse either without the other
]


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Llama 3's template refuses several calls in a message, and drops any text beside a call."""
    result: list[Json] = []
    pending: list[Json] = []  # each goes in just before its result

    def release(count: int) -> None:
        result.extend(_calling([call]) for call in pending[:count])
        del pending[:count]

    for message in messages:
        if message["role"] == "tool":
            pending.sort(key=lambda call: call.get("id") != message.get("tool_call_id"))
        release(1 if message["role"] == "tool" else len(pending))
        pending += message.get("tool_calls", [])
        if message["content"] or "tool_calls" not in message:
            result.append(_without_calls(message))
    release(len(pending))
    return result


def calls_as_text(messages: list[Json]) -> list[Json]:
    """Results become one user turn, since many templates insist that user and assistant alternate."""
    result: list[Json] = []
    after_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        elif "tool_calls" in message:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
            calls = [f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}" for call in calls]
            message = _without_calls(message) | {"content": "\n".join([text, *calls] if text else calls)}
        if after_result and message["role"] == "user":
            result[-1]["content"] += "\n" + message["content"]
        else:
            result.append(message)
        after_result = role == "tool"
    return result


def _opening(messages: list[Json]) -> int:
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def _joined(messages: list[Json], *roles: str) -> list[Json]:
    """Each run of turns in one of these roles becomes one turn. Calls end a run."""
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if message["role"] == last.get("role") in roles and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])} for run in runs]


def _calling(calls: list[Json]) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _without_calls(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "tool_calls"}
