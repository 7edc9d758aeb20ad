"""The benchmark of quality measures what it says."""

import numpy as np
import pytest
import torch

from benchmarks.quality import predictions
from benchmarks.quality.divergence import divergences, mean, ratio
from benchmarks.quality.text import CHUNK
from benchmarks.variants import Variant
from engine.core import startup
from tests.engine.models.folders import save_model


@pytest.mark.parametrize("noise", [0.01, 0.5])
def test_the_divergence_is_torchs_although_unlikely_tokens_are_left_out(noise):
    torch.manual_seed(0)
    logits = 4 * torch.randn(20, 5000, dtype=torch.float64)
    base, other = logits.log_softmax(1), (logits + noise * torch.randn_like(logits)).log_softmax(1)
    expected = torch.kl_div(other, base, log_target=True).sum(1)
    assert divergences(base.float().numpy(), other.float().numpy()) == pytest.approx(expected.numpy(), rel=0.01)


def test_the_errors_are_the_spread_of_repeated_measurements():
    chance, means, ratios = np.random.default_rng(0), [], []
    for _ in range(300):
        shared = chance.exponential(size=120).repeat(17)  # hard passages are hard for both
        ours, theirs = shared * chance.uniform(0.5, 1.5, (2, len(shared)))
        means.append(mean(ours))
        ratios.append(ratio(1.2 * ours, theirs))
    for estimates, truth in [(means, 1), (ratios, 1.2)]:
        values, errors = np.transpose(estimates)
        assert values.mean() == pytest.approx(truth, rel=0.02)
        assert errors.mean() == pytest.approx(values.std(), rel=0.15)


def test_the_logits_that_are_read_from_an_engine_are_those_of_the_scored_positions(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "_grammar_compiler", lambda checkpoint: None)
    folder = save_model(tmp_path, num_hidden_layers=1, max_position_embeddings=2 * CHUNK)
    chunks = np.random.default_rng(0).integers(400, size=(1, CHUNK), dtype=np.int32)
    variant = Variant(str(folder), {"dtype": "float32", "kernels": "reference"})
    found, expected = list(predictions.degas(variant, chunks, 100)), list(predictions.transformers(folder, chunks))
    np.testing.assert_allclose(found, expected, atol=1e-3)
