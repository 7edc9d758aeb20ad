"""The server and the Python API share a front end, so they give the same replies."""

import asyncio

from engine import LLM, SamplingParams
from tests.deployments.inline import Inline, model_config, start_replica, stop_replica
from tests.engine.models.folders import save_model
from tests.engine.text.folders import PLAIN, qwen

SETTINGS = {"device": "cpu", "dtype": "float32", "kernels": "reference", "kv_cache_tokens": 1024, "max_num_seqs": 4}
HELLO = [{"role": "user", "content": "Hello"}]


def test_choices_of_one_seed_are_the_same_on_both(tmp_path):
    folder = qwen(save_model(tmp_path, "qwen3"), PLAIN)
    asked = {"n": 3, "seed": 5, "temperature": 1, "max_tokens": 12, "allowed_token_ids": list(range(64, 90))}

    async def served():
        config = model_config(folder, **SETTINGS)
        server = Inline(config, [replica := await start_replica(config)])
        try:
            text = await server.ask("/v1/completions", asked | {"prompt": "the dog"})
            chat = await server.ask("/v1/chat/completions", asked | {"messages": HELLO})
        finally:
            await stop_replica(replica)
        return [each["text"] for each in text.json["choices"]] + [
            each["message"]["content"] for each in chat.json["choices"]
        ]

    with LLM(folder, **SETTINGS) as llm:
        replies = llm.generate("the dog", SamplingParams(**asked)) + llm.chat(HELLO, SamplingParams(**asked))
    texts = [reply.text for reply in replies]
    assert asyncio.run(served()) == texts and len(set(texts[:3])) == len(set(texts[3:])) == 3
