"""Whole forwards in bfloat16 at a real model's shape, against transformers in float32."""

import random
from contextlib import closing

import pytest
import torch

from engine.bench.shapes import SHAPES
from engine.config import EngineConfig
from engine.core.loading import Checkpoint
from engine.core.startup import start
from engine.protocol.request import Request, SamplingParams
from engine.runner.buckets import decode_buckets, mixed_buckets
from tests.engine.scenarios import play_together

pytestmark = [pytest.mark.gpu, pytest.mark.whole_card]

SPEC = SHAPES["llama-1b"]
TOP = 5
# In logprob. Logits are about 4 where they are largest, and bfloat16 holds those to 0.016.
MOST_ERROR, MEAN_ERROR = 0.15, 0.03


@pytest.fixture(scope="module")
def oracle():
    transformers = pytest.importorskip("transformers")
    layer = SPEC.layers[0]
    config = transformers.LlamaConfig(
        vocab_size=SPEC.vocab, hidden_size=SPEC.hidden_size, intermediate_size=layer.mlp.intermediate_size,
        num_hidden_layers=len(SPEC.layers),
        num_attention_heads=layer.attention.heads, num_key_value_heads=layer.attention.kv_heads,
        max_position_embeddings=SPEC.context, rms_norm_eps=layer.norm.eps, tie_word_embeddings=True,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        drawn = torch.randn_like(weight)
        weight.copy_((drawn / weight.shape[1] ** 0.5 if weight.ndim > 1 else 1 + drawn / 10).bfloat16())
    return model.eval()


@pytest.fixture(scope="module")
def core(oracle):
    weights = oracle.state_dict()
    checkpoint = Checkpoint(SPEC, lambda name, shape: weights[name].bfloat16().cpu())
    config = EngineConfig("random", "cuda", max_num_batched_tokens=8192, kv_cache_tokens=2**15)
    with closing(start(config, checkpoint=checkpoint)) as core:
        yield core


def check(core, oracle, prompts, reply=3):
    """Returns the sizes of the steps. Each reply's own tokens are fed to the oracle."""
    params = SamplingParams(max_tokens=reply, temperature=0, logprobs=TOP, ignore_eos=True)
    core.timeline.recent.clear()
    replies = play_together(core, *(Request(id, prompt, params) for id, prompt in enumerate(prompts)))
    ids = torch.tensor([prompt + replies[id].tokens[:-1] for id, prompt in enumerate(prompts)], device="cuda")
    tokens, got = torch.tensor([[each.top for each in replies[id].logprobs] for id in replies], device="cuda").unbind(3)
    errors = (oracle(ids, logits_to_keep=reply).logits.log_softmax(2).gather(2, tokens.long()) - got).abs()
    assert errors.max() < MOST_ERROR and errors.mean() < MEAN_ERROR, (len(prompts), len(prompts[0]))
    return {step.tokens for step in core.timeline.recent}


def tokens(size, seed):
    return random.Random(seed).choices(range(SPEC.vocab), k=size)


def test_every_decode_bucket_equals_transformers(core, oracle):
    for rows, *_ in decode_buckets(core.runner.limits, pads=True):
        assert rows in check(core, oracle, [tokens(20, 1000 * rows + row) for row in range(rows)])


def test_every_mixed_bucket_equals_transformers(core, oracle):
    for _, size, *_ in mixed_buckets(core.runner.limits, pads=True):
        assert size - 3 in check(core, oracle, [tokens(size - 3, size)])


def test_a_short_chunk_after_a_long_cached_prefix_equals_transformers(core, oracle):
    prefix = tokens(6000, 0)
    check(core, oracle, [prefix + tokens(1, 1)])
    assert 32 in check(core, oracle, [prefix + tokens(32, 2)])
