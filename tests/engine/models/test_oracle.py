"""Whole models against transformers."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine import LLM, SamplingParams
from engine.checkpoint.hub import locate
from engine.config import EngineConfig
from engine.core.startup import start
from engine.protocol.request import Request
from tests.counts import usually
from tests.engine.models.folders import SMOLLM2, save_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama3-rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    "llama-biases-sharded": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "shard": "300KB"},
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 64},
    "qwen2": {"model_type": "qwen2"},
    "qwen3-tied": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-biases": {"model_type": "qwen3", "attention_bias": True, "head_dim": 64},
}
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "1, 1, 2, 3, 5, 8,",
    "Once upon a time",
    "A",
    " ",
    "Le chat est sur la",
    "日本の首都は",
    "🙂🙂🙂 I feel",
    '{"name": "Ada", "born":',
    "SELECT name FROM users WHERE",
    "Q: What is 17 times 3?\nA:",
    "<html>\n  <head>",
    "Dear Sir or Madam,\n\n",
    "# Installing\n\n```bash\n",
    "THE QUICK BROWN FOX",
    "$$\\int_0^1 x^2 dx =",
    "<|im_start|>user\nName three birds.<|im_end|>\n<|im_start|>assistant\n",
    "<|im_start|>user\nSay only yes.<|im_end|>\n<|im_start|>assistant\nYes",
    "Rivers carry silt to the sea, and deltas grow where they slow down. " * 6 + "In short,",
]
both_kernels = pytest.mark.parametrize("kernels", ["auto", "reference"])


def our_logits(model, tokens, ends, **settings):
    """The logits after each of `ends` tokens. Each step finds the KV of the earlier ones in the prefix cache."""
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 48, "kv_cache_tokens": 256}
    core, lines = start(EngineConfig(str(model), device="cpu", **sizes, **settings)), []
    try:
        for id, end in enumerate(ends):
            core.add(Request(id, tokens[:end], SamplingParams(max_tokens=1)))
            while core.has_work:
                core.tick()
            lines.append(core.runner.model.logits[0].to(torch.float32, copy=True))
    finally:
        core.close()
    return torch.stack(lines)


@cache
def their_logits(model, tokens, ends, dtype):
    with torch.inference_mode():
        oracle = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        return oracle(torch.tensor([tokens])).logits[0, [end - 1 for end in ends]].float()


def assert_within_twice_transformers_error(model, tokens, ends, kernels):
    exact = their_logits(model, tokens, ends, torch.float32)
    theirs = their_logits(model, tokens, ends, torch.bfloat16) - exact
    ours = our_logits(model, tokens, ends, dtype="bfloat16", kernels=kernels) - exact
    assert ours.norm() <= 2 * theirs.norm()
    assert ours.abs().max() <= 2 * theirs.abs().max()


@pytest.fixture(scope="module", params=MODELS)
def small(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp(request.param), **MODELS[request.param])
    tokens = torch.randint(400, (200,), generator=torch.Generator().manual_seed(0))
    return folder, tuple(tokens.tolist()), (1, 2, 16, 17, 40, 150, 161, 200)


@both_kernels
def test_float32_logits_match_transformers(small, kernels):
    ours = our_logits(*small, dtype="float32", kernels=kernels)
    torch.testing.assert_close(ours, their_logits(*small, torch.float32), atol=1e-4, rtol=0)


@both_kernels
def test_bfloat16_error_is_within_twice_transformers(small, kernels):
    assert_within_twice_transformers_error(*small, kernels)


@both_kernels
def test_smollm2_bfloat16_error_is_within_twice_transformers(kernels):
    folder = locate(SMOLLM2, weights=True)
    tokens = tuple(AutoTokenizer.from_pretrained(folder).encode(" ".join(PROMPTS))[:49])
    assert_within_twice_transformers_error(folder, tokens, (3, 9, 17, 20, 33, 37, 49), kernels)


def test_smollm2_greedy_tokens_equal_transformers_alone_and_batched():
    folder, length = locate(SMOLLM2, weights=True), 16
    tokenizer = AutoTokenizer.from_pretrained(folder)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chosen = usually(PROMPTS[3::4], full=PROMPTS)
    expected, end = [], tokenizer.eos_token_id
    for prompts in (chosen[:-1], chosen[-1:]):  # the last is long, and the others would be padded to it
        inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
        rows = oracle.generate(**inputs, max_new_tokens=length, do_sample=False)[:, inputs.input_ids.shape[1] :]
        expected += [row[: row.index(end) + 1] if end in row else row for row in rows.tolist()]

    params = SamplingParams(temperature=0, max_tokens=length)
    sizes = {"kv_cache_tokens": 2048, "max_num_seqs": 20, "max_num_batched_tokens": 64}
    with LLM(folder, device="cpu", dtype="float32", enable_prefix_caching=False, **sizes) as llm:
        assert [llm.generate(prompt, params)[0].token_ids for prompt in chosen] == expected
        replies = llm.generate(chosen, params)
    assert [reply.token_ids for reply in replies] == expected
    assert [reply.text for reply in replies] == tokenizer.batch_decode(expected, skip_special_tokens=True)
