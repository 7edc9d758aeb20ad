"""Text completions and the tokenizer's routes, from real weights."""

import pytest
import torch
from openai.types import Completion
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.deployments.server import MODEL

PROMPT = "The capital of France is"


def complete(client, prompt=PROMPT, **fields):
    return client.completions.create(**{"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": 6} | fields)


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


def test_text_and_token_ids_give_the_same_reply_streamed_or_not(real, client, tokenizer):
    body = real.ask("/v1/completions", {"prompt": PROMPT, "temperature": 0, "max_tokens": 6})[1]
    said = Completion.model_validate(body, strict=True).choices[0].text
    assert said.startswith(" Paris") and complete(client, tokenizer.encode(PROMPT)).choices[0].text == said
    *chunks, last = complete(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == said
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage.completion_tokens == 6


def test_list_of_prompts_gives_n_choices_for_each_in_order(client, tokenizer):
    prompts = [PROMPT, "One, two, three,"]
    alone = [complete(client, prompt, max_tokens=2).choices[0].text for prompt in prompts]
    for batch in (prompts, [tokenizer.encode(prompt) for prompt in prompts]):
        reply = complete(client, batch, n=2, max_tokens=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert reply.usage.prompt_tokens == sum(len(tokenizer.encode(prompt)) for prompt in prompts)


def test_echo_scores_the_prompt_as_transformers_does_even_when_it_is_cached(client, tokenizer, model_folder):
    prompt = "Edgar Degas painted dancers, horses and laundresses in Paris, and he disliked being called a realist."
    ids = torch.tensor([tokenizer.encode(prompt)])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)(ids).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    for _ in range(2):
        reply = complete(client, prompt, echo=True, logprobs=1, max_tokens=0)
        (choice,) = reply.choices
        assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (prompt, "length", 0)
        assert choice.logprobs.token_logprobs[0] is None and choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_lays_prompt_and_reply_end_to_end(client, stream):
    reply = complete(client, echo=True, logprobs=2, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    text = "".join(choice.text for choice in choices)
    tokens = [token for choice in choices for token in choice.logprobs.tokens]
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    assert text == PROMPT + complete(client).choices[0].text == "".join(tokens)
    assert offsets == [len("".join(tokens[:count])) for count in range(len(tokens))]


def test_end_token_keeps_its_place_in_a_completions_logprobs(client, tokenizer):
    choice = complete(client, echo=True, logprobs=1, logit_bias={str(tokenizer.eos_token_id): 100}).choices[0]
    assert choice.text == PROMPT and len(choice.logprobs.tokens) == len(tokenizer.encode(PROMPT)) + 1


def test_tokenize_matches_transformers_and_detokenize_undoes_it(real, tokenizer):
    text = "Grüße, 世界! " * 400
    answer = real.ask("/tokenize", {"model": MODEL, "prompt": text, "return_token_strs": True})[1]
    assert answer["tokens"] == tokenizer.encode(text) and answer["count"] == len(answer["token_strs"])
    assert real.ask("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": text})
    messages = [{"role": "user", "content": "Hello"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert real.ask("/tokenize", {"messages": messages})[1]["tokens"] == expected
