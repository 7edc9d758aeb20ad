"""What a reply says, streamed or plain, and whether that is right. Each fault raises Wrong."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

import jsonschema

from benchmarks.soak.cases import Case, Json


class Wrong(Exception):
    """The server broke a promise."""


class Refused(Exception):
    """The server failed the request in one of the ways that it documents. Its text is the error's code."""


_EXCUSES = ("queue_full", "unavailable", "replicas_lost")


@dataclass
class Choice:
    text: str = ""
    calls: list[list[str]] = field(default_factory=list)  # name, arguments
    scored: list[str] = field(default_factory=list)  # the tokens that have logprobs
    finish: str | None = None


@dataclass
class Reply:
    choices: dict[int, Choice]
    prompt_tokens: int
    completion_tokens: int


def error_of(body: bytes) -> Json:
    try:
        error = json.loads(body)["error"]
        if error["message"].strip() and error["type"]:
            return error
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise Wrong(f"an error without a message in OpenAI's shape: {body[:200]!r}")


def failure(body: bytes) -> Exception:
    """For the error that a valid request got."""
    error = error_of(body)
    return Refused(error["code"]) if error.get("code") in _EXCUSES else Wrong(f"a valid request failed: {error}")


def from_stream(body: bytes) -> Reply:
    events = [event.removeprefix(b"data: ") for event in body.split(b"\n\n")]
    if len(events) < 3 or events[-2:] != [b"[DONE]", b""]:
        raise Wrong(f"a stream ended without [DONE]: {body[-200:]!r}")
    chunks = [json.loads(event) for event in events[:-2]]
    if "error" in chunks[-1]:
        raise failure(events[-3])
    return from_chunks(chunks)


def from_chunks(chunks: list[Json]) -> Reply:
    """A plain reply is one chunk."""
    choices: dict[int, Choice] = defaultdict(Choice)
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice, message = choices[part["index"]], part.get("delta") or part.get("message") or {}
        if choice.finish:
            raise Wrong(f"choice {part['index']} went on after its end")
        choice.text += part.get("text") or message.get("content") or ""
        for call in message.get("tool_calls") or ():
            if name := call["function"].get("name"):
                choice.calls.append([name, ""])
            choice.calls[-1][1] += call["function"]["arguments"]
        scores = part.get("logprobs") or {}
        choice.scored += scores.get("tokens") or [each["token"] for each in scores.get("content") or ()]
        choice.finish = part["finish_reason"]
    usage = chunks[-1]["usage"]
    prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
    if usage["total_tokens"] != prompt + completion or usage["prompt_tokens_details"]["cached_tokens"] > prompt:
        raise Wrong(f"the usage does not add up: {usage}")
    return Reply(dict(sorted(choices.items())), prompt, completion)


def check(case: Case, reply: Reply, reference: Reply | None) -> int:
    """Returns the number of JSON documents that it validated."""
    count, most = case.body.get("n", 1), case.body["max_tokens"]
    choices = list(reply.choices.values())
    if sorted(reply.choices) != list(range(count)) or not all(choice.finish for choice in choices):
        raise Wrong(f"{count} choices were asked for, and these ended: {[choice.finish for choice in choices]}")
    least = sum(most if choice.finish == "length" else 1 for choice in choices)
    if not least <= reply.completion_tokens <= count * most:
        raise Wrong(f"the usage has {reply.completion_tokens} tokens, not from {least} to {count * most}")
    if case.body.get("logprobs") and sum(len(choice.scored) for choice in choices) != reply.completion_tokens:
        raise Wrong(f"the usage has {reply.completion_tokens} tokens, but another number have logprobs")
    if reference and reply != reference:
        raise Wrong(f"the reply differs from its reference: {_difference(repr(reply), repr(reference))}")
    whole = [choice for choice in choices if case.schema and choice.finish != "length"]
    for choice in whole:
        _check_json(case, choice)
    return len(whole)


def _check_json(case: Case, choice: Choice) -> None:
    text = choice.text
    if tools := case.body.get("tools"):
        allowed = tools if case.body["tool_choice"] == "required" else [case.body["tool_choice"]]
        if len(choice.calls) != 1 or choice.calls[0][0] not in [tool["function"]["name"] for tool in allowed]:
            raise Wrong(f"one call of an allowed tool was asked for, not {choice}")
        text = choice.calls[0][1]
    try:
        jsonschema.Draft202012Validator(case.schema or {}).validate(json.loads(text))
    except (ValueError, jsonschema.ValidationError) as error:
        raise Wrong(f"{text!r} does not fit its schema: {str(error).splitlines()[0]}") from None


def _difference(found: str, expected: str) -> str:
    at = next((at for at, pair in enumerate(zip(found, expected, strict=False)) if pair[0] != pair[1]), 0)
    start = max(0, at - 30)
    return f"{found[start : at + 50]!r} for {expected[start : at + 50]!r}"
