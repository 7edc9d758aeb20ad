"""An event stream whose client is slow, or whose source fails."""

import asyncio
import json

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from deployments.api.dialect import event
from deployments.api.openai.chat import ChatBody, ChatWriter
from deployments.gateway.stream import MAX_BACKLOG_BYTES, EventStream
from deployments.messages import Accepted, DeltaBatch
from engine.errors import RequestError
from engine.frontend.delta import Delta

PIECE = "x" * 2**20


def chat_writer():
    return ChatWriter(ChatBody(messages=[{}]), "1", "m", Accepted("f", False, 1))


def chunks(events):
    return [json.loads(each.removeprefix(b"data: ")) for each in events.split(b"\n\n") if each]


def read_after_the_source_has_ended(count, error=None):
    """The events that a stalled client gets in the end, and how many messages were taken from the source."""
    taken, received = [], bytearray()

    async def run():
        closed = asyncio.Event()

        async def source():
            try:
                for number in range(count):
                    taken.append(number)
                    yield PIECE
                    await asyncio.sleep(0)
                if error:
                    raise error
            finally:
                closed.set()

        async def send(message):
            await closed.wait()
            received.extend(message.get("body", b""))

        writer = chat_writer()
        writer.events = event
        await asyncio.wait_for(EventStream(source(), writer)({}, None, send), 60)

    asyncio.run(run())
    *events, done, _ = received.decode().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(each.removeprefix("data: ")) for each in events], len(taken)


def test_source_is_drained_while_the_client_stalls_and_nothing_is_lost():
    assert read_after_the_source_has_ended(5) == ([PIECE] * 5, 5)


def test_client_that_falls_too_far_behind_is_cut_off_with_an_error():
    events, taken = read_after_the_source_has_ended(100)
    assert taken <= MAX_BACKLOG_BYTES // len(PIECE) + 2
    assert "behind" in events[-1]["error"]["message"]


def test_unexpected_failure_ends_the_stream_with_an_error_that_hides_its_details():
    events, _ = read_after_the_source_has_ended(1, KeyError("secret"))
    assert events[-1]["error"]["type"] == "server_error" and "secret" not in json.dumps(events[-1])


def test_openais_client_joins_choices_that_begin_out_of_order():
    writer, state = chat_writer(), ChatCompletionStreamState()
    for index in (2, 0, 1):
        for chunk in chunks(
            writer.events(DeltaBatch([Delta(index, [7], f"reply {index}", "", [], None, "stop")], None))
        ):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    assert [each.message.content for each in state.get_final_completion().choices] == ["reply 0", "reply 1", "reply 2"]


def test_error_that_quotes_a_request_is_short_and_can_be_sent():
    error = RequestError(f"role is \ud800{'a' * 10**6} but must be user", "b" * 10**6)
    events, _ = read_after_the_source_has_ended(0, error)
    assert len(json.dumps(events)) < 3000 and events[0]["error"]["message"].endswith("but must be user")
