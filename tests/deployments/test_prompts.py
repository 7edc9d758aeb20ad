"""A long list of prompts takes turns on the replica's threads."""

import asyncio
import contextlib
from dataclasses import replace

from deployments.messages import Call, Text
from deployments.replica.prompts import Prompts
from engine.protocol.request import SamplingParams
from engine.text.tokenizer import Tokenizer
from tests.engine.core.harness import strict_loop
from tests.engine.text import folders


def test_a_list_keeps_its_order_and_is_read_no_further_once_its_client_has_left(tmp_path, monkeypatch):
    tokenizer = Tokenizer(folders.pieces(tmp_path))
    with contextlib.closing(strict_loop()) as loop:
        info = replace(loop.info, vocab=len(tokenizer))
    prompts, encode, read = Prompts(tokenizer, info, None), tokenizer.encode, []
    call = Call([Text(str(number)) for number in range(100)], SamplingParams(max_tokens=1))
    assert [each.tokens for each in asyncio.run(prompts.prepare(call))] == [encode(each.text) for each in call.prompts]

    async def leave_at_once():
        task = asyncio.create_task(prompts.prepare(call))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: read.append(text) or encode(text, **options))
    asyncio.run(leave_at_once())
    prompts._readers.shutdown()
    assert len(read) <= 16
