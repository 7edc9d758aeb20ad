"""Quantizing a 16-bit model as it loads."""

from itertools import product

import pytest
import torch
from click.testing import CliRunner

from deployments.cli import main
from engine.checkpoint.hub import quiet
from engine.config import EngineConfig
from engine.core.drafters import open_drafter
from engine.core.loading import as_asked, open_checkpoint
from engine.kernels.quantized import Quantized
from engine.layers.formats.rounding import ROUNDINGS
from tests.counts import usually
from tests.engine.formats.test_readers import ENDS, TOKENS
from tests.engine.formats.writers import small_model
from tests.engine.models.test_oracle import our_logits
from tests.engine.text.folders import qwen


def error(weight, unpacked):
    return float((unpacked - weight).norm() / weight.norm())


@pytest.mark.parametrize(("precision", "most"), [("fp8", 0.03), ("int8", 0.006), ("int4", 0.09)])
def test_error_is_that_of_the_precision_whatever_the_size_of_a_line(precision, most):
    weight = torch.randn(40, 1001, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 40)[:, None]
    weight[7], weight[8, :32] = 0, 0
    unpacked = ROUNDINGS[precision](weight.bfloat16()).unpacked()
    assert not unpacked[7].any() and not unpacked[8, :32].any()
    assert max(error(*pair) for pair in zip(weight, unpacked, strict=True) if pair[0].any()) < 1.1 * most


@pytest.mark.parametrize("precision", ROUNDINGS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(precision, value):
    weight = torch.ones(2, 64)
    weight[1, 5] = value
    assert ROUNDINGS[precision](weight).unpacked().isfinite().all(1).tolist() == [True, False]


@pytest.mark.parametrize(("precision", "tied"), usually([("int4", True)], full=product(ROUNDINGS, (False, True))))
def test_engine_runs_the_rounded_weights_and_foresees_their_size(tmp_path, precision, tied):
    (oracle := small_model(tie_word_embeddings=tied)).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    weights, inventory = as_asked(precision, checkpoint.spec, checkpoint.weights, checkpoint.inventory)
    for name, parameter in oracle.named_parameters():
        weight = weights(name, parameter.shape)
        assert isinstance(weight, Quantized) == (parameter.ndim == 2)
        if isinstance(weight, Quantized):
            assert weight.bits == (4 if precision == "int4" and "layers" in name else 8)
            assert weight.nbytes == pytest.approx(inventory.extents[name].packed, rel=0.03)
            parameter.data = weight.unpacked()
    ours = our_logits(tmp_path, TOKENS, ENDS, dtype="float32", kernels="reference", quantization=precision)
    theirs = oracle(torch.tensor([TOKENS])).logits[0, [end - 1 for end in ENDS]]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_draft_model_is_rounded_like_its_target(tmp_path):
    small_model().save_pretrained(tmp_path)
    model = str(qwen(tmp_path))
    config = EngineConfig(model, quantization="int4", speculative_config={"method": "draft_model", "model": model})
    drafter = open_drafter(config, open_checkpoint(model), True, quiet)
    assert drafter.weights("model.layers.1.mlp.up_proj.weight", (288, 160)).bits == 4


def test_start_up_names_the_scheme(tmp_path):
    small_model().save_pretrained(tmp_path)
    flags = ["--raw", "--device", "cpu", "--kernels", "reference", "--max-tokens", "1", "-q", "int4"]
    result = CliRunner().invoke(main, ["generate", str(qwen(tmp_path)), "Hi", *flags])
    assert result.exit_code == 0 and "with weights in int4" in result.stderr
