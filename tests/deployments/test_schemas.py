"""Request bodies, without a server."""

import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParams
from pydantic import ValidationError

from deployments.schemas.body import parse
from deployments.schemas.chat import ChatBody
from deployments.schemas.completion import CompletionBody
from engine.errors import RequestError

BODIES = [
    (ChatBody, ChatParams, {"messages": [{"role": "user", "content": "Hello"}]}),
    (CompletionBody, TextParams, {"prompt": "Hello"}),
]


def call(kind, body):
    return parse(kind, json.dumps(body).encode()).to_call()


@pytest.mark.parametrize(("kind", "official", "least"), BODIES)
def test_null_in_any_optional_field_means_absent(kind, official, least):
    nulls = dict.fromkeys([*official.__annotations__, *kind.model_fields, *kind.refused])
    assert call(kind, nulls | least) == call(kind, least)
    nested = {"stream_options": {"include_usage": None}, "response_format": {"type": "text", "json_schema": None}}
    assert call(kind, least | nested) == call(kind, least)


@pytest.mark.parametrize(("kind", "official", "least"), BODIES)
def test_refused_field_passes_only_with_a_value_that_asks_for_nothing(kind, official, least):
    for name, refusal in kind.refused.items():
        assert all(call(kind, least | {name: value}) == call(kind, least) for value in refusal.harmless)
        with pytest.raises(RequestError, match=f"{name} is not supported") as caught:
            call(kind, least | {name: "something"})
        assert caught.value.field == name


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": -(10**400)}, "max_tokens"),
        ({"logit_bias": dict.fromkeys(range(2000), "x")}, "logit_bias.*may have 1,024"),
        ({"structured_outputs": dict.fromkeys(range(2000), 1)}, "structured_outputs.*may have 1,024"),
        ({"structured_outputs": {"choice": ["?" * 1000] * 200}}, "may have 131,072"),
    ],
    ids=["max_tokens", "logit_bias", "keys", "choice"],
)
def test_what_would_stall_a_gateway_is_refused_before_any_work_on_it(fields, cause):
    with pytest.raises(RequestError, match=cause):
        call(CompletionBody, {"prompt": "Hello"} | fields)


@pytest.mark.parametrize("field", ["allowed_token_ids", "stop_token_ids", "stop", "messages", "tools"])
def test_a_list_of_wrong_items_makes_one_error(field):
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({"messages": [{"role": "user", "content": "Hello"}], field: [1.5] * 50})
    assert caught.value.error_count() == 1
