"""What the Triton kernels of vision models must do. A subclass gives the fixtures `device` and `dtype`."""

import math
from dataclasses import replace

import pytest
import torch

from engine.bench.shapes import moondream_spec
from engine.kernels.comparison import run_both
from engine.kernels.trials import ints
from engine.kernels.trials_vision import VisionTrials
from engine.protocol.automata import is_value
from engine.protocol.layout import COORDINATE_IDS
from engine.protocol.merging import Shuffle, Stitch
from engine.protocol.spec import RegionSpec, VisionSpec
from tests.engine.specs import varied

SEEING = varied(
    moondream_spec(), 1, vocab=211, context=4096, hidden_size=72, intermediate_size=104, heads=2, kv_heads=2,
    head_dim=16, regions=RegionSpec(coordinate_features=12, size_features=20),
    vision=VisionSpec(70, 14, 1, 48, 104, 2, Stitch(1), most_crops=7, most_bidirectional=26),
)  # fmt: skip
# Several blocks, the last of each partial.
WIDE = replace(
    SEEING, hidden_size=1100, vision=replace(SEEING.vision, side=95, patch=19, hidden_size=1100, intermediate_size=1500)
)
OPERATIONS = ["gather_range", "normalise", "layer_norm", "gelu", "average", "scatter", "fourier", "locate"]


class VisionCases:
    @pytest.mark.parametrize("lines", [0, 3])
    @pytest.mark.parametrize("operation", OPERATIONS)
    def test_vision_operations_equal_the_reference(self, device, dtype, operation, lines):
        getattr(VisionTrials(device, WIDE, dtype, lines), operation)()

    @pytest.mark.parametrize(
        ("across", "head_dim", "crops"),
        [(9, 72, 2), (8, 64, 1), (11, 96, 1), (2, 8, 3), (3, 72, 0)],
        ids=["a tail and a short last block", "whole blocks", "a long last block", "less than a tile", "empty"],
    )
    def test_attention_within_crops_equals_the_reference(self, device, dtype, across, head_dim, crops):
        spec = replace(SEEING, vision=VisionSpec(across, 1, 1, 2 * head_dim, 16, 2, Shuffle(1)))
        VisionTrials(device, spec, dtype).attend_crops(crops)

    def test_a_prefix_attends_bidirectionally(self, device, dtype):
        """Entries that run from its middle past its end, to its end, from its end, and on a row that has none."""
        runs = [(0, 48, 40), (2, 64, 6), (4, 69, 1), (6, 70, 3), (1, 0, 5)]
        VisionTrials(device, varied(SEEING, heads=1, kv_heads=1), dtype).attention(runs, 6, 56, visible_until=70)

    def test_waves_of_many_turns_lose_no_precision(self, device):
        """These products are exact in float32, though 2 pi times them is not."""
        speeds, arguments = torch.tensor([[16_001.0, -9_999.0]]), (torch.zeros(2, 2), torch.zeros(1, 16), ints([1]))
        ids = ints([COORDINATE_IDS + 777])
        got, _ = run_both(device, lambda kernels, *rest: kernels.fourier(*rest), ids, speeds, *arguments)
        angles = 2 * math.pi * 777 / 1024 * speeds[0].double()
        torch.testing.assert_close(got[3][0, :4], torch.cat([angles.cos(), angles.sin()]).float(), atol=2e-6, rtol=0)

    @pytest.mark.parametrize("broken", [torch.nan, -torch.inf])
    def test_broken_scores_give_ids_that_exist(self, device, dtype, broken):
        scores, *rest = VisionTrials(device, SEEING, dtype).locations()
        for each in (scores.logits, scores.coordinates, scores.sizes):
            each.fill_(broken)
        got, _ = run_both(device, lambda kernels, *arguments: kernels.locate(*arguments), scores, *rest)
        tokens = got[4].tokens.tolist()
        assert any(map(is_value, tokens)) and all(is_value(token) or 0 <= token < SEEING.vocab for token in tokens)
