"""Scripted tokens through the replica's text side and the gateway's shapes, into the official client's reader."""

import asyncio

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from autoscaling.tracker import Tracker
from deployments.api.openai.generation import StreamOptions
from deployments.api.openai.replies import ChatReply
from deployments.messages import Accepted, Call, Failure
from deployments.replica import dispatcher as dispatcher
from deployments.replica.answer import Answer
from deployments.replica.prompts import Prepared
from engine.protocol.request import SamplingParams
from engine.protocol.results import Finish, Results
from engine.text.reply import ReplyFormat
from engine.text.tokenizer import Tokenizer

END, WORD = 2, 1000
CALLS = (
    "<think>\nTwo things.\n</think>\n\nLooking."
    '<tool_call>\n{"name": "a", "arguments": {"x": 1}}\n</tool_call>\n'
    '<tool_call>\n{"name": "b", "arguments": {"y": "é"}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return Tokenizer(model_folder)


async def opened(tokenizer, *, stream=True, format=None, n=1, **params):
    aborted, params = [], SamplingParams(seed=1, **params)
    answer = Answer(call := Call([[1]], params, n, stream))
    board = dispatcher.Dispatcher(tokenizer, [END], Tracker(8, 1024, 0), lambda request: None, aborted.append)
    board.admit(answer)
    await board.open(answer, call, [Prepared([1], params, format, (), None, True)])
    return board, answer, aborted


async def sent(answer):
    """The message that is due now, if there is one."""
    task = asyncio.create_task(answer.next())
    await asyncio.sleep(0)
    return task.result() if task.done() else task.cancel() and None


@pytest.mark.parametrize("stream", [True, False])
def test_thinking_text_and_unconstrained_calls_reach_the_client_apart(tokenizer, stream, monkeypatch):
    monkeypatch.setattr(dispatcher, "MESSAGES_PER_SECOND", 1e9)

    async def run():
        board, answer, _ = await opened(
            tokenizer, stream=stream, format=ReplyFormat("optional", functions=frozenset("ab"))
        )
        outputs = []
        for token in [*tokenizer.encode(CALLS), END]:
            board.deliver(Results(requests=[0], tokens=[token], finishes=[Finish(0, "stop")] * (token == END)))
            outputs.append(await sent(answer))
        return outputs

    outputs, reply = asyncio.run(run()), ChatReply("1", "m", Accepted("f", False, 1), StreamOptions())
    if stream:
        state = ChatCompletionStreamState()
        for chunk in (chunk for output in outputs for chunk in reply.chunks(output)):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
        (choice,) = state.get_final_completion().model_dump()["choices"]
    else:
        assert not any(outputs[:-1])
        (choice,) = reply.whole(outputs[-1])["choices"]
    message = choice["message"]
    assert (message["reasoning"], message["content"], choice["finish_reason"]) == (
        "Two things.",
        "Looking.",
        "tool_calls",
    )
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    assert calls == [("a", '{"x": 1}'), ("b", '{"y": "é"}')]


def test_first_and_last_tokens_leave_at_once_and_those_between_wait_for_the_budget(tokenizer, monkeypatch):
    monkeypatch.setattr(dispatcher, "MESSAGES_PER_SECOND", 0.001)

    async def run():
        board, answer, _ = await opened(tokenizer)
        counts = []
        for last in (False, False, False, True):
            board.deliver(Results(requests=[0], tokens=[WORD], finishes=[Finish(0, "length")] * last))
            counts.append((output := await sent(answer)) and len(output.deltas[0].tokens))
        return counts

    assert asyncio.run(run()) == [1, None, None, 3]


def test_token_that_waits_for_the_budget_leaves_even_if_no_other_follows(tokenizer, monkeypatch):
    monkeypatch.setattr(dispatcher, "MESSAGES_PER_SECOND", 20)

    async def run():
        board, answer, _ = await opened(tokenizer)
        for token in (WORD, WORD + 1):
            board.deliver(Results(requests=[0], tokens=[token]))
            assert (await asyncio.wait_for(answer.next(), 60)).deltas[0].tokens == [token]

    asyncio.run(run())


def test_stop_string_aborts_the_request_and_tokens_in_flight_are_not_counted(tokenizer):
    async def run():
        board, answer, aborted = await opened(tokenizer, stop=[" b"])
        for token in tokenizer.encode("a b c d"):
            board.deliver(Results(requests=[0], tokens=[token]))
        output = await sent(answer)
        assert (output.deltas[0].text, aborted) == ("a", [0])
        assert output.usage.completion_tokens == board.tally.generation_tokens == 2

    asyncio.run(run())


def test_one_failed_choice_fails_the_call_and_aborts_the_others(tokenizer):
    async def run():
        board, answer, aborted = await opened(tokenizer, n=3)
        board.deliver(Results(finishes=[Finish(1, "error", "the grammar cannot go on")]))
        assert await sent(answer) == Failure(400, "the grammar cannot go on") and {0, 2} <= set(aborted)

    asyncio.run(run())
