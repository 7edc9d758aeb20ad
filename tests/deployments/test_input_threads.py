"""A long list of prompts takes turns on the replica's threads."""

import asyncio
import contextlib
import threading
from dataclasses import replace

from deployments.replica.input_threads import InputThreads
from engine.frontend.call import Call, ChoiceProgress, Text
from engine.frontend.input import InputProcessor
from engine.frontend.output import TextOutputProcessor
from engine.protocol.request import SamplingParams
from engine.text.tokenizer import Tokenizer
from tests.engine.core.harness import strict_core
from tests.engine.text import folders


def test_a_list_keeps_its_order_and_is_read_no_further_once_its_client_has_left(tmp_path, monkeypatch):
    tokenizer = Tokenizer(folders.pieces(tmp_path))
    with contextlib.closing(strict_core()) as core:
        info = replace(core.info, vocab=len(tokenizer))
    threads, encode, read = InputThreads(InputProcessor(tokenizer, info), None), tokenizer.encode, []
    call = Call([Text(str(number)) for number in range(100)], SamplingParams(max_tokens=1))
    assert [list(request.prompt) for request, _ in asyncio.run(threads.process(call))] == [
        encode(each.text) for each in call.prompts
    ]

    async def leave_at_once():
        task = asyncio.create_task(threads.process(call))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: read.append(text) or encode(text, **options))
    asyncio.run(leave_at_once())
    threads._prompt_threads.shutdown()
    assert len(read) <= 16


def test_a_resumed_call_is_replayed_off_the_event_loop(tmp_path, monkeypatch):
    tokenizer = Tokenizer(folders.pieces(tmp_path))
    with contextlib.closing(strict_core()) as core:
        info = replace(core.info, vocab=len(tokenizer))
    threads, replayed_on = InputThreads(InputProcessor(tokenizer, info), None), []
    monkeypatch.setattr(TextOutputProcessor, "replay", lambda *_: replayed_on.append(threading.current_thread()))
    asyncio.run(threads.process(Call([Text("1")], SamplingParams(max_tokens=9), progress={0: ChoiceProgress([5], 0)})))
    assert len(replayed_on) == 1 and replayed_on[0] is not threading.main_thread()
