import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from engine import LLM, DegasError, Grammar, RequestError, SamplingParams
from engine.protocol.results import Finish, Logprobs, Results
from engine.text.tokenizer import Tokenizer
from tests.engine.models.folders import SMOLLM2, save_model
from tests.engine.text.folders import PLAIN, qwen

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
LONG = replace(GREEDY, max_tokens=200)
HELLO = [{"role": "user", "content": "Hello"}]
SETTINGS = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 1024, "max_num_seqs": 4}
BAD_N = (0, 129, 1.5, "2", True, None)
needs_grammars = pytest.mark.skipif(not find_spec("llguidance"), reason="needs llguidance")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen(save_model(tmp_path_factory.mktemp("model"), "qwen3"), PLAIN)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **SETTINGS) as llm:
        yield llm


def stats(llm):
    return llm._driver._core.stats()


def test_importing_the_package_loads_no_torch():
    code = "import sys; from engine import LLM, SamplingParams; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_batch_keeps_its_order_and_each_prompt_its_params(llm):
    prompts = ["the dog", [5, 6, 7], "Hello", "Paris", "fox", "over"]
    params = [replace(GREEDY, max_tokens=count) for count in (9, 2, 5, 1, 7, 3)]
    replies = llm.generate(prompts, params)
    assert replies == [llm.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
    assert [(len(reply.token_ids), reply.finish_reason) for reply in replies] == [
        (each.max_tokens, "length") for each in params
    ]


def test_each_prompt_gets_n_replies_in_a_row_of_which_the_first_is_its_only_one_without_n(llm):
    once = replace(GREEDY, temperature=1, seed=7, logprobs=0)
    replies = llm.generate(["the dog", "Paris"], [replace(once, n=3), replace(once, n=np.int64(2))])
    alone = llm.generate(["the dog", "Paris"], once)
    assert [replies[0].token_ids, replies[3].token_ids] == [each.token_ids for each in alone]
    assert [each.prompt_token_ids for each in replies] == [alone[at].prompt_token_ids for at in (0, 0, 0, 1, 1)]
    assert len({tuple(each.token_ids) for each in replies}) == 5
    assert all([score.token for score in each.logprobs] == each.token_ids for each in replies)
    assert len(llm.chat(HELLO, replace(once, n=6))) == 6  # more than there are rows


def test_stream_refuses_several_replies(llm):
    for stream, prompt in [(llm.stream, "dog"), (llm.stream_chat, HELLO)]:
        with pytest.raises(RequestError, match="n is 2 but a stream is one reply; use generate or chat") as caught:
            stream(prompt, replace(GREEDY, n=2))
        assert caught.value.field == "n" and stats(llm).waiting == 0


def test_stop_string_cuts_a_run_of_tokens_and_leaves_the_next_run_alone(llm, monkeypatch):
    core, requests = llm._driver._core, []
    tokens = [token for letter in "abcdefg" for token in llm._inputs.tokenizer.encode(letter)]

    def tick():
        first, second = (request.id for request in requests)
        logprobs = {index: Logprobs(token, -index, []) for index, token in enumerate(tokens)}
        finishes = [Finish(first, "length"), Finish(second, "length")]
        return Results(requests=[first] * 4 + [second] * 3, tokens=tokens, logprobs=logprobs, finishes=finishes)

    monkeypatch.setattr(core, "add", requests.append)
    monkeypatch.setattr(core, "tick", tick)
    cut, whole = llm.generate("dog", SamplingParams(n=2, stop="b", logprobs=0))
    assert (cut.text, cut.token_ids, cut.finish_reason) == ("a", tokens[:2], "stop")
    assert (whole.text, whole.token_ids, whole.finish_reason) == ("efg", tokens[4:], "length")
    assert [[each.logprob for each in reply.logprobs] for reply in (cut, whole)] == [[0, -1], [-4, -5, -6]]


def test_streams_read_in_turn_equal_the_batch(llm):
    streams, texts = [llm.stream("the dog", GREEDY), llm.stream_chat(HELLO, GREEDY)], ["", ""]
    for _ in range(GREEDY.max_tokens + 2):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    replies = llm.generate("the dog", GREEDY) + llm.chat(HELLO, GREEDY)
    assert [stream.reply for stream in streams] == replies
    assert texts == [reply.text for reply in replies]


def test_threads_share_one_engine(llm):
    prompts = ["the dog", "Hello", "Paris"]
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda prompt: "".join(llm.stream(prompt, GREEDY)), prompts))
    assert texts == [reply.text for reply in llm.generate(prompts, GREEDY)]


def test_closing_or_dropping_a_stream_aborts_it(llm):
    with llm.stream("the dog", LONG) as stream:
        next(stream)
        assert stats(llm).running == 1
    assert list(stream) == [] and stream.reply is None
    next(llm.stream("the fox", LONG))
    llm.generate("Hello", GREEDY)
    assert stats(llm).running == stats(llm).waiting == stats(llm).kv_pages["held"] == 0


def test_stop_string_cuts_the_text_and_frees_the_request(llm):
    letters = replace(LONG, temperature=1, seed=0, allowed_token_ids=range(64, 90))
    whole = llm.generate("the dog", letters)[0].text
    reply = llm.generate("the dog", replace(letters, stop=whole[10:13], logprobs=0))[0]
    assert (reply.text, reply.finish_reason) == (whole[: whole.index(whole[10:13])], "stop")
    assert len(reply.token_ids) == len(reply.logprobs) == len(reply.text) + 3
    llm.generate("Hello", GREEDY)
    assert stats(llm).running == 0


def test_logprobs_of_a_reply_equal_those_of_the_same_tokens_as_a_prompt(llm):
    reply = llm.generate([[5, 6]], replace(GREEDY, logprobs=2))[0]
    assert [(each.token, len(each.top)) for each in reply.logprobs] == [(token, 2) for token in reply.token_ids]
    echo = llm.generate([[5, 6, *reply.token_ids]], SamplingParams(max_tokens=1, prompt_logprobs=True))[0]
    expected = [each.logprob for each in reply.logprobs]
    assert [each.logprob for each in echo.prompt_logprobs[1:]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "params", "complaint"),
    [
        ("", GREEDY, "prompt is empty"),
        ([400], GREEDY, "prompt holds 400"),
        (7, GREEDY, "a prompt is text or a list of token ids"),
        ("dog " * 300, GREEDY, "This model.* prompt has"),
        ("dog", SamplingParams(top_p=2), "top_p is 2"),
        *(("dog", SamplingParams(n=n), f"n is {n!r} but must be a whole number from 1 to 128") for n in BAD_N),
        ("dog", SamplingParams(max_tokens=0), "max_tokens is 0"),
        ("dog", SamplingParams(grammar="a+"), "grammar must be Grammar"),
        ("dog", {"top_p": 1}, "params must be a SamplingParams"),
        pytest.param("dog", SamplingParams(grammar=Grammar("regex", "(")), "the regular", marks=needs_grammars),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_item_in_a_batch_raises_before_anything_runs(llm, prompt, params, complaint):
    before = stats(llm).steps
    with pytest.raises(RequestError, match=f"item 1 of the batch: {complaint}"):
        llm.generate(["fine", prompt], [GREEDY, params])
    assert (stats(llm).steps, stats(llm).waiting) == (before, 0)


def test_ctrl_c_inside_a_tick_aborts_the_batch_and_leaves_the_engine_sound(llm, monkeypatch):
    expected, core = llm.generate("the dog", GREEDY), llm._driver._core
    commit = core.loop._commit

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        commit(*arguments)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(core.loop, "_commit", interrupted)
        llm.generate("the fox", LONG)
    signal.signal(signal.SIGINT, previous)
    assert llm.generate("the dog", GREEDY) == expected
    assert (stats(llm).running, len(core.runner.free_slots)) == (0, 2)


@needs_grammars
def test_a_stream_with_a_bad_grammar_raises_before_it_is_read(llm):
    with pytest.raises(RequestError, match="regular expression"):
        llm.stream("dog", SamplingParams(grammar=Grammar("regex", "(")))


@pytest.mark.parametrize("setting", [{"device": "gpu"}, {"max_num_seqs": 0}, {"enforce_eager": "no"}], ids=str)
def test_a_bad_setting_is_refused_by_name(folder, setting):
    with pytest.raises(DegasError, match=f"{next(iter(setting))} is .* but must be"):
        LLM(folder, **setting)


def test_closed_llm_says_so(folder):
    with LLM(folder, **SETTINGS) as llm:
        stream = llm.stream("dog", LONG)
    for use in (lambda: llm.generate("dog"), lambda: next(stream)):
        with pytest.raises(DegasError, match="closed"):
            use()


@needs_grammars
def test_smollm2_answers_follows_a_schema_and_calls_a_tool():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    params = SamplingParams(temperature=0, max_tokens=80)
    schema = Grammar("json", json.dumps(city | {"additionalProperties": False}))
    with LLM(SMOLLM2, **SETTINGS) as llm:
        capital = [{"role": "user", "content": "What is the capital of France?"}]
        plain, formatted = llm.chat([capital, capital], [params, replace(params, grammar=schema)])
        weather = [{"role": "user", "content": "What is the weather in Paris?"}]
        (called,) = llm.chat(weather, params, tools=tools, tool_choice="required")
    assert "Paris" in plain.text and (plain.finish_reason, plain.token_ids[-1]) == ("stop", 2)
    assert json.loads(formatted.text) == {"city": "Paris"}
    assert (called.text, called.finish_reason) == ("", "tool_calls")
    assert called.tool_calls == [("get_weather", '{"city": "Paris"}')]


def test_numpy_numbers_and_arrays_equal_pythons_own(llm):
    numbers = {"max_tokens": 6, "min_tokens": 1, "temperature": 0.5, "top_k": 9, "seed": 1, "logprobs": 1}
    lists = {"stop": ["zz"], "stop_token_ids": [3, 4], "allowed_token_ids": list(range(3, 90))}
    own = SamplingParams(**numbers, **lists, logit_bias={7: 2.0}, ignore_eos=True)
    held = {name: np.float32(value) if value == 0.5 else np.int64(value) for name, value in numbers.items()}
    held |= {name: np.array(value) for name, value in lists.items()}
    theirs = SamplingParams(**held, logit_bias={np.int32(7): np.float16(2)}, ignore_eos=np.True_)
    ids = np.array([[5, 6, 7], [8, 9, 10]])
    expected = llm.generate(ids.tolist(), own)
    for prompts in (ids, list(ids), [list(row) for row in ids]):
        replies = llm.generate(prompts, theirs)
        assert replies == expected and json.dumps(replies[0].prompt_token_ids) == "[5, 6, 7]"
    assert llm.generate(np.array(["fox", "dog"]), own) == llm.generate(["fox", "dog"], own)
    assert llm.chat(HELLO, own, chat_template_kwargs={"budget": np.int64(3)}) == llm.chat(HELLO, own)
    with pytest.raises(RequestError, match=r"max_tokens is 1\.5 but must be a whole number"):
        llm.generate("fox", SamplingParams(max_tokens=np.float64(1.5)))


def test_half_an_emoji_is_read_as_the_replacement_character(llm):
    assert llm.generate("a \ud83d", GREEDY) == llm.generate("a \ufffd", GREEDY)


@pytest.mark.parametrize("text", ["dog " * 2000, "d" * 2**21], ids=["tokens", "characters"])
def test_full_context_keeps_its_code_in_a_batch(llm, text):
    for ask in (lambda: llm.generate(["a", text]), lambda: llm.chat([HELLO, [{"role": "user", "content": text}]])):
        with pytest.raises(RequestError, match=f"maximum context length is {llm.info.max_model_len} tokens") as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"


@needs_grammars
def test_no_stop_cuts_constrained_text(llm):
    params = SamplingParams(
        grammar=Grammar("regex", "a:b:c"), stop=[":"], stop_token_ids=llm._inputs.tokenizer.encode(":")
    )
    (reply,) = llm.generate("fox", params)
    assert (reply.text, reply.finish_reason) == ("a:b:c", "stop")


def test_stop_token_does_not_end_thinking(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(llm._inputs.tokenizer, "template", Tokenizer(qwen(tmp_path)).template)
    colon = llm._inputs.tokenizer.encode(":")
    params = SamplingParams(max_tokens=3, allowed_token_ids=colon, stop_token_ids=colon)
    thinking, answering = (llm.chat(HELLO, params, chat_template_kwargs={"must_think": each})[0] for each in (1, 0))
    assert (thinking.reasoning, thinking.finish_reason) == (":::", "length")
    assert (answering.text, answering.token_ids, answering.finish_reason) == ("", colon, "stop")


@needs_grammars
def test_reply_that_breaks_its_schema_is_an_error_and_leaves_its_batch_alone(llm):
    twice = {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    tokens = {token: 100 for text in ('"', ",", "]") for token in llm._inputs.tokenizer.encode(text)}
    params = SamplingParams(temperature=0, max_tokens=40, grammar=Grammar("json", json.dumps(twice)))
    params = replace(params, logit_bias={token: 100 - 30 * rank for rank, token in enumerate(tokens)})
    failed, other = llm.generate(["fox", "dog"], [params, GREEDY])
    assert (json.loads(failed.text), failed.finish_reason, other.finish_reason) == (["", ""], "error", "length")
    with pytest.raises(RequestError, match="does not fit") as caught:
        list(llm.stream("fox", params))
    assert (str(caught.value), caught.value.code) == (failed.error, "invalid_reply")
