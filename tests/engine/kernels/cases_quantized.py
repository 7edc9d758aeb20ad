"""What the Triton kernels must do with quantized weights. A subclass gives the fixtures `device` and `dtype`."""

from dataclasses import replace

import pytest

from engine.errors import DegasError
from engine.kernels.layouts import LAYOUTS, Layout, random_matrix
from engine.kernels.operands import Operands
from engine.kernels.ops.matrices import matrix_cases
from engine.protocol.spec import NormSpec, dense_spec
from engine.runner.selfcheck import check
from tests.counts import only_in_full, usually

ODD = {
    "by line, with offsets": Layout(8, offsets=True),
    "groups of 48": Layout(4, 48),
    "groups of 256": Layout(8, 256, activations="int8"),
}


def check_matrix(device, weight, lines, rounding=True):
    """As that of a model whose every size is its inputs, and which has both kinds of norm."""
    size = weight.inputs if rounding else 0
    spec = dense_spec(1, 1, 1, size, size, 1, 1, 16)
    spec = replace(spec, layers=(spec.layers[0], replace(spec.layers[0], norm=NormSpec("layer", 1e-5))))
    for case in matrix_cases(spec, Operands(weight.dtype), weight, lines):
        check(device, case)


class QuantizedCases:
    @pytest.mark.parametrize("name", usually(["Q8_0", "MXFP4", "IQ4_XS", "Q3_K"], full=[*LAYOUTS, *ODD]))
    def test_every_layout_equals_the_reference(self, device, dtype, name):
        """Neither size is round, and the last group and block are short. In full, a 1-bit plane has two tiles."""
        weight = random_matrix((LAYOUTS | ODD)[name], 27, usually(275, full=531), dtype)
        check_matrix(device, weight, [3], rounding=False)

    @pytest.mark.parametrize("name", usually(["FP8 blocks"], full=["FP8", "FP8 blocks", "W8A8"]))
    def test_products_in_8_bits_equal_the_reference(self, device, dtype, name):
        check_matrix(device, random_matrix(LAYOUTS[name], 27, 384, dtype), [33], rounding=usually(False, full=True))

    @pytest.mark.parametrize("lines", usually([20], full=[1, 20, 40, 140]))
    def test_a_product_that_is_split_equals_the_reference(self, device, dtype, lines):
        check_matrix(device, random_matrix(LAYOUTS["AWQ"], usually(16, full=70), 1000, dtype), [lines])

    @only_in_full
    @pytest.mark.parametrize(("name", "size", "lines"), [("GPTQ desc_act", 64, 520), ("W4A16", 1, 1)])
    def test_columns_out_of_order_and_a_single_weight_equal_the_reference(self, device, dtype, name, size, lines):
        check_matrix(device, random_matrix(LAYOUTS[name], size, size, dtype), [3, lines])

    def test_a_large_matrix_is_packed_and_expanded_in_slabs(self, device, dtype, monkeypatch):
        monkeypatch.setattr("engine.kernels.triton.tiles._SLAB", 100 * 64)
        monkeypatch.setattr("engine.kernels.triton.linear.MOST_EXPANDED", 256 * 64)
        check_matrix(device, random_matrix(LAYOUTS["Q4_K"], 300, 64, dtype), [521])

    @only_in_full
    def test_scales_below_float16s_range_keep_their_precision(self, device, dtype):
        weight = random_matrix(LAYOUTS["FP8 blocks"], 16, 200, dtype)
        check_matrix(
            device,
            replace(weight, scales=replace(weight.scales, values=weight.scales.values / 500), activations="none"),
            [2],
        )

    def test_groups_that_no_kernel_takes_are_refused(self, device, dtype):
        with pytest.raises(DegasError, match="a scale for each 24 inputs"):
            check_matrix(device, random_matrix(Layout(4, 24), 16, 96, dtype), [1])
