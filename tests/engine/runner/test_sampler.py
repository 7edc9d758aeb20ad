"""The reference sampler against transformers' processors, and its noise against the distribution."""

import pytest
import torch
import transformers

from engine.kernels.ops.noise import gumbel
from engine.protocol.request import Request, SamplingParams
from tests.engine.core.harness import strict_core
from tests.engine.scenarios import SPEC, play_together
from tests.engine.strict import raw

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_gumbel_max_draws_from_the_softmax(varied):
    logits, draws = torch.linspace(0, -3, 16), 8000
    noise = [gumbel(*((at, 0, 5) if varied == "seed" else (5, 0, at)), torch.arange(16)) for at in range(draws)]
    seen = torch.bincount((logits + torch.stack(noise)).argmax(1), minlength=16)
    expected = logits.softmax(0) * draws
    assert ((seen - expected) ** 2 / expected).sum() < 37.7  # chi-squared, 15 degrees, p = 0.001


def test_noise_is_finite_and_has_gumbels_moments():
    noise = gumbel(1, 2, 3, torch.arange(2_000_000))
    assert noise.isfinite().all()
    assert (float(noise.mean()), float(noise.var())) == pytest.approx((0.5772, 1.6449), abs=0.01)


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.3}, [transformers.TopPLogitsWarper(0.3)]),
        ({"min_p": 0.4}, [transformers.MinPLogitsWarper(0.4)]),
        ({"top_k": 30, "top_p": 0.5}, [transformers.TopKLogitsWarper(30), transformers.TopPLogitsWarper(0.5)]),
        ({"repetition_penalty": 0.3}, [transformers.RepetitionPenaltyLogitsProcessor(0.3)]),
        ({"logit_bias": {7: 4.0}}, [transformers.SequenceBiasLogitsProcessor([[[7], 4.0]])]),
    ],
)
def test_each_token_is_the_one_that_transformers_scores_and_the_noise_choose(settings, processors):
    core, tokens = strict_core(pipeline_depth=1), list(PROMPT)
    core.add(Request(0, PROMPT, SamplingParams(max_tokens=40, seed=11, temperature=0.8, ignore_eos=True, **settings)))
    warm = transformers.TemperatureLogitsWarper(0.8)
    filters = "Warper" in type(processors[0]).__name__
    while core.has_work:
        (token,) = core.tick().tokens
        scores = raw(core.runner.model.logits)[:1].clone()
        for processor in [warm, *processors] if filters else [*processors, warm]:
            scores = processor(torch.tensor([tokens]), scores)
        assert token == (scores[0] + gumbel(11, 0, len(tokens), torch.arange(SPEC.vocab))).argmax()
        tokens.append(token)


def test_presence_and_frequency_count_the_reply_and_not_the_prompt():
    core, uses = strict_core(pipeline_depth=1), torch.zeros(SPEC.vocab)
    params = SamplingParams(
        max_tokens=60, temperature=0, presence_penalty=-0.6, frequency_penalty=0.25, ignore_eos=True
    )
    core.add(Request(0, PROMPT, params))
    while core.has_work:
        (token,) = core.tick().tokens
        assert token == (raw(core.runner.model.logits)[0] - 0.25 * uses + 0.6 * (uses > 0)).argmax()
        uses[token] += 1
    assert uses.max() > 1


def test_scoring_a_prompt_gives_the_logprobs_that_generating_it_gave():
    params = SamplingParams(max_tokens=30, seed=1, logprobs=2, ignore_eos=True)
    generated = play_together(core := strict_core(), Request(0, PROMPT, params))[0]
    scoring = SamplingParams(max_tokens=1, logprobs=2, prompt_logprobs=True)
    scored = play_together(core, Request(1, PROMPT + generated.tokens, scoring))[1].prompt_logprobs
    assert [each.token for each in scored] == PROMPT[1:] + generated.tokens
    assert [each.logprob for each in scored[-30:]] == pytest.approx(
        [each.logprob for each in generated.logprobs], abs=1e-4
    )
