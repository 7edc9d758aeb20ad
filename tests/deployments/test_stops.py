"""Stops and schemas in a replica, and what a client sees of them."""

import asyncio
import json

import pytest

from tests.deployments.inline import Inline, model_config, start_replica, stop_replica

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
# Once it has begun to answer, a random model cannot think instead.
BEGUN = {"messages": [*HELLO["messages"], {"role": "assistant", "content": "So"}], "continue_final_message": True}


@pytest.fixture(scope="module")
def ask(thinking_folder):
    """A simulated engine, which gives any token that a grammar allows."""
    config = model_config(thinking_folder, device="simulated", gpu_profile="b200", max_model_len=512, max_num_seqs=8)
    with asyncio.Runner() as runner:
        replica = runner.run(start_replica(config))
        yield lambda path, body: runner.run(Inline(config, [replica]).ask(path, {"seed": 1} | body))
        runner.run(stop_replica(replica))


def forced(**properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return BEGUN | {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}}


def test_no_stop_cuts_a_schema_or_a_forced_call(ask):
    schema = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}
    (choice,) = ask(CHAT, BEGUN | {"structured_outputs": {"json": schema}, "stop": [":"]}).json["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == ({"ok": 1}, "stop")
    (choice,) = ask(CHAT, forced(city={"const": "Rome"}) | {"stop": ["city"]}).json["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"city": "Rome"}


def test_forced_call_cut_by_max_tokens_has_no_content(ask):
    for most in (1, 3, 9):
        (choice,) = ask(CHAT, forced(city={"const": "Rome"}) | {"max_tokens": most}).json["choices"]
        assert (choice["message"]["content"] or "", choice["finish_reason"]) == ("", "length")


def test_stop_token_ends_content_but_not_thinking(ask):
    (colon,) = ask("/tokenize", {"prompt": ":"}).json["tokens"]
    body = HELLO | {"allowed_token_ids": [colon], "stop_token_ids": [colon], "max_tokens": 3}
    (thinking,), (answering,) = (
        ask(CHAT, body | {"reasoning_effort": each}).json["choices"] for each in ("low", "none")
    )
    assert (thinking["message"]["reasoning"], thinking["finish_reason"]) == (":::", "length")
    assert (answering["message"]["content"], answering["finish_reason"]) == ("", "stop")


# A grammar cannot compare the items, and so lets the reply end with two that are equal.
NEVER = {
    "type": "array",
    "items": {"type": "string", "maxLength": 0},
    "minItems": 2,
    "uniqueItems": True,
    "maxItems": 2,
}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": "a", "structured_outputs": {"json": NEVER}, "max_tokens": 99}),
        (CHAT, BEGUN | {"structured_outputs": {"json": NEVER}, "n": 2}),
        (CHAT, forced(name=NEVER)),
    ],
)
def test_reply_that_breaks_its_schema_is_never_a_success(ask, path, body):
    reply = ask(path, body)
    assert (reply.status, reply.json["error"]["code"]) == (400, "invalid_reply")
    stream = ask(path, body | {"stream": True})
    *chunks, last = stream.events
    assert last["error"]["code"] == "invalid_reply"
    assert not any(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": [5] * 512}),
        (TEXT, {"prompt": "a" * 2**21}),
        (TEXT, {"prompt": "a", "max_tokens": 512}),
        (CHAT, {"messages": [{"role": "user", "content": "dog " * 600}], "stream": True}),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2**21}]}),
        (CHAT, HELLO | {"max_completion_tokens": 512}),
    ],
    ids=range(6),
)
def test_full_context_has_its_code_and_its_words(ask, path, body):
    reply = ask(path, body)
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")
    assert reply.json["error"]["message"].startswith("This model's maximum context length is 512 tokens.")
