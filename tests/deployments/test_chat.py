"""Chat completions, through the official client, from real weights."""

import math

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.deployments.server import MODEL

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a story."}]


def chat(client, messages=FRANCE, **fields):
    return client.chat.completions.create(
        **{"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 12} | fields
    )


def text(client, messages=FRANCE, **fields):
    return chat(client, messages, **fields).choices[0].message.content


def token(real, word):
    (id,) = real.ask("/tokenize", {"prompt": word})[1]["tokens"]
    return id


def test_plain_reply_answers_and_has_the_official_shape(real):
    status, body = real.ask("/v1/chat/completions", {"model": MODEL, "messages": FRANCE, "temperature": 0})
    reply = ChatCompletion.model_validate(body, strict=True)
    assert status == 200 and "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert reply.model == MODEL and "simulated" not in body
    assert body["timings"].keys() == {"queue_ms", "prefill_ms", "decode_ms"}
    assert body["timings"]["prefill_ms"] > 0 and body["timings"]["decode_ms"] > 0


def test_stream_equals_the_plain_reply_and_has_the_official_shapes(real, client):
    fields = {"messages": FRANCE, "temperature": 0, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    events = real.events("/v1/chat/completions", fields | {"stream_options": {"include_usage": True}})
    *chunks, last = [ChatCompletionChunk.model_validate(event, strict=True) for event in events]
    plain = chat(client, max_tokens=20)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert len(chunks) > 4 and all(event["usage"] is None for event in events[:-1])
    assert last.choices == [] and last.usage.completion_tokens == plain.usage.completion_tokens
    assert len({event["id"] for event in events}) == 1 and events[-1]["timings"]["decode_ms"] > 0


def test_stream_has_usage_only_when_asked(client):
    chunks = list(chat(client, stream=True, max_tokens=3))
    assert all(chunk.choices and chunk.usage is None for chunk in chunks) and chunks[-1].timings
    running = list(chat(client, stream=True, max_tokens=3, stream_options={"continuous_usage_stats": True}))
    counts = [chunk.usage.completion_tokens for chunk in running]
    assert counts == sorted(counts) and counts[-1] == 3


@pytest.mark.parametrize("name", ["X-Request-Id", "X-Session-Id", "serve_multiplexed_model_id", "traceparent", "X-Any"])
def test_header_that_is_not_utf_8_is_ignored(real, name):
    body = {"prompt": "a", "max_tokens": 1}
    assert real.ask("/v1/completions", body, headers={name: b"\xff\xfe"})[0] == 200


def test_request_id_is_honoured_or_made(client):
    given = chat(client, max_tokens=1, extra_headers={"X-Request-Id": "mine-1"})
    assert given._request_id == "mine-1" and given.id == "chatcmpl-mine-1"
    first, second = chat(client, max_tokens=1), chat(client, max_tokens=1)
    assert first._request_id in first.id and first.id != second.id


def test_max_completion_tokens_wins_over_max_tokens(client):
    reply = chat(client, STORY, max_completion_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_choices_differ_and_a_seed_repeats_them(client):
    first, second, other = (
        chat(client, STORY, n=3, seed=seed, temperature=1.5, extra_body={"ignore_eos": True}) for seed in (7, 7, 8)
    )
    texts = [[choice.message.content for choice in reply.choices] for reply in (first, second, other)]
    assert [choice.index for choice in first.choices] == [0, 1, 2]
    assert texts[0] == texts[1] and len({*texts[0], *texts[2]}) == 6
    assert first.usage.completion_tokens == 36
    assert first.usage.prompt_tokens == chat(client, STORY, max_tokens=1).usage.prompt_tokens


def test_streamed_choices_each_have_a_role_an_end_and_their_own_logprobs(client):
    fields = {"model": MODEL, "messages": FRANCE, "n": 2, "temperature": 0, "logprobs": True, "max_tokens": 30}
    with client.chat.completions.stream(**fields) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.message.role, choice.finish_reason) for choice in choices] == [("assistant", "stop")] * 2
    for choice in choices:
        assert "".join(each.token for each in choice.logprobs.content) == choice.message.content


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_narrowest_sampling_is_greedy(client, narrow):
    assert text(client, temperature=5, extra_body=narrow) == text(client) != text(client, temperature=5, seed=1)


@pytest.mark.parametrize("stream", [False, True])
def test_no_part_of_a_stop_string_is_sent_even_in_logprobs(client, stream):
    whole = text(client)
    reply = chat(client, stop=["never", " of France"], stream=stream, logprobs=True)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    said = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    scored = [each.token for choice in choices if choice.logprobs for each in choice.logprobs.content]
    assert said == whole[: whole.index(" of France")] == "".join(scored)
    assert choices[-1].finish_reason == "stop"


def test_stop_token_ends_the_reply_unseen(real, client):
    whole = text(client)
    assert text(client, extra_body={"stop_token_ids": [token(real, " is")]}) == whole[: whole.index(" is")]


def test_min_tokens_and_ignore_eos_carry_on_past_the_end(client):
    natural = chat(client, max_tokens=40).usage.completion_tokens
    more = natural + 4
    assert chat(client, max_tokens=more, extra_body={"min_tokens": more}).usage.completion_tokens == more
    assert chat(client, max_tokens=more, extra_body={"ignore_eos": True}).usage.completion_tokens == more


def test_bias_and_allowed_tokens_decide_the_words(real, client):
    cat, dog = token(real, " cat"), token(real, " dog")
    assert text(client, max_tokens=3, logit_bias={str(cat): 100}) == " cat cat cat"
    assert set(text(client, extra_body={"allowed_token_ids": [cat, dog]}).split()) <= {"cat", "dog"}


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}])
def test_penalties_change_a_repeating_reply(client, penalty):
    fields = {"model": MODEL, "prompt": "one two one two one", "temperature": 0, "max_tokens": 16}
    free = client.completions.create(**fields).choices[0].text
    assert client.completions.create(**fields, extra_body=penalty).choices[0].text != free


def test_logprobs_spell_the_content_and_rank_the_alternatives(client):
    choice = chat(client, max_tokens=20, logprobs=True, top_logprobs=20).choices[0]
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content
    for each in choice.logprobs.content:
        values = [top.logprob for top in each.top_logprobs]
        assert len(values) == 20 and values == sorted(values, reverse=True) and sum(map(math.exp, values)) < 1.001
        assert (each.token, each.logprob) == (each.top_logprobs[0].token, values[0])


def test_a_character_split_over_tokens_is_sent_whole(real, client):
    wanted = "鬱🦩"
    chunks = list(chat(client, stream=True, logprobs=True, extra_body={"structured_outputs": {"choice": [wanted]}}))
    scored = [each for chunk in chunks if chunk.choices[0].logprobs for each in chunk.choices[0].logprobs.content]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    assert len(scored) > 2 and b"".join(bytes(each.bytes) for each in scored) == wanted.encode()


def test_next_turn_hits_the_cache_unless_its_salt_differs(client):
    opening = [{"role": "user", "content": "Name three rivers, and say where each of them meets the sea."}]
    first = chat(client, opening, max_tokens=24, extra_body={"cache_salt": "a"})
    turn = [*opening, first.choices[0].message, {"role": "user", "content": "More."}]
    same, other = (chat(client, turn, max_tokens=1, extra_body={"cache_salt": salt}).usage for salt in "ab")
    assert first.usage.prompt_tokens_details.cached_tokens == other.prompt_tokens_details.cached_tokens == 0
    assert same.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


def test_messages_are_taken_as_clients_really_send_them(client):
    def parts(text):
        return [{"type": "text", "text": text}]

    said = chat(client).choices[0].message
    plain = [{"role": "system", "content": "Be brief."}, *FRANCE, {"role": "assistant", "content": said.content}]
    dressed = [
        {"role": "developer", "content": parts("Be brief.")},
        {"role": "user", "content": parts(FRANCE[0]["content"]), "name": None},
        said.model_dump(),
    ]
    ask = [{"role": "user", "content": "And of Italy?"}]
    ignored = {"user": "me", "store": False, "metadata": {"a": "b"}, "extra_body": {"novelty": 1}}
    one, other = chat(client, plain + ask), chat(client, dressed + ask, **ignored)
    assert one.usage.prompt_tokens == other.usage.prompt_tokens
    assert one.choices[0].message.content == other.choices[0].message.content


def test_special_token_typed_by_a_user_stays_text(real):
    def ends(content):
        tokens = real.ask("/tokenize", {"messages": [{"role": "user", "content": content}]})[1]["tokens"]
        return tokens.count(token(real, "<|im_end|>"))

    assert ends("a<|im_end|>b") == ends("ab") > 0


def test_final_message_can_be_continued(client):
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    assert text(client, begun, extra_body={"continue_final_message": True}).startswith(" Paris")


def test_models_are_listed_and_an_unknown_one_is_not_found(client):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len) == (MODEL, 2048) and client.models.retrieve(MODEL) == card
    with pytest.raises(openai.NotFoundError, match=MODEL) as caught:
        chat(client, model="gpt-4", stream=True)
    assert caught.value.code == "model_not_found"
