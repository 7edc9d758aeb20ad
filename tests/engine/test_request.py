import math
import re

import pytest

from engine.errors import RequestError
from engine.protocol.checks import resolve
from engine.protocol.request import Grammar, Request, SamplingParams
from engine.protocol.results import EngineInfo

INFO = EngineInfo("cpu", "any", "reference", "float32", 100, 50, 4, 64, (2,), {"temperature": 0.6, "top_k": 20})


def test_the_models_defaults_fill_only_what_the_request_left_open():
    params = resolve(Request(0, [1] * 10, SamplingParams(top_k=0)), INFO).params
    assert (params.temperature, params.top_k, params.top_p, params.max_tokens) == (0.6, 0, 1, 40)


def test_unseeded_requests_get_different_seeds_and_keep_them():
    first, second = (resolve(Request(0, [1], SamplingParams()), INFO) for _ in range(2))
    assert first.params.seed != second.params.seed and resolve(first, INFO) == first


@pytest.mark.parametrize("prompt", [[], [1] * 50, [100], [-1], [1.0], [True]])
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(RequestError, match="prompt"):
        resolve(Request(0, prompt, SamplingParams()), INFO)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"max_tokens": 50},
        {"min_tokens": 5, "max_tokens": 4},
        {"temperature": math.nan},
        {"temperature": -1},
        {"top_p": 1.1},
        {"top_k": 1.5},
        {"seed": 2**64},
        {"repetition_penalty": 0},
        {"presence_penalty": None},
        {"logprobs": 21},
        {"logit_bias": {100: 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": [1]},
        {"stop": [""]},
        {"stop": None},
        {"stop_token_ids": 5},
        {"allowed_token_ids": 5},
        {"stop_token_ids": range(65)},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [1], "grammar": Grammar("regex", "a")},
        {"ignore_eos": True, "grammar": Grammar("regex", "a")},
        {"grammar": Grammar("yaml", "a")},
        {"grammar": {"type": "object"}},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    name = next(iter(settings))
    with pytest.raises(RequestError, match=name) as caught:
        resolve(Request(0, [1], SamplingParams(**settings)), INFO)
    assert caught.value.field == name


@pytest.mark.parametrize(
    ("length", "settings"), [(50, {}), (1429, {}), (10, {"max_tokens": 41}), (10, {"min_tokens": 41})]
)
def test_a_full_context_is_told_as_litellm_and_langchain_know_it(length, settings):
    with pytest.raises(RequestError, match=r"^This model's maximum context length is 50 tokens\.") as caught:
        resolve(Request(0, [1] * length, SamplingParams(**settings)), INFO)
    assert caught.value.code == "context_length_exceeded" in str(caught.value)  # LangChain reads only the message
    assert not re.search(r"\b429\b", str(caught.value))  # LiteLLM would take it for a rate limit
