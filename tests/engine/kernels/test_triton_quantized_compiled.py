"""The kernels of an 8B model with quantized weights or FP8 pages, compiled for cards that need not be there."""

import pytest

from engine.kernels.layouts import LAYOUTS
from tests.counts import only_in_full, usually
from tests.engine.kernels.test_triton_compiled import SHARED_BYTES, compiled, printed_by, programs_at_once

JOBS = usually(
    ["AWQ:bfloat16:90:_multiply/8"],
    full=[
        *(f"{name}:bfloat16:90:_multiply/8" for name in LAYOUTS),
        *(f"{name}:bfloat16:{card}:_multiply" for name in ("FP8", "FP8 blocks", "Q6_K") for card in SHARED_BYTES),
        *(f"{name}:bfloat16:90:{prefix}" for name in ("FP8", "FP8 blocks") for prefix in ("_r", "_silu")),
        *(f"fp8-cache:bfloat16:{card}:{prefix}" for card in SHARED_BYTES for prefix in ("attend", "_rotate")),
        *("W8A8:float16:80:_multiply", "Q8_0:float16:89:_multiply", "Q4_K:float32:89:_multiply"),
        *("GPTQ desc_act:bfloat16:90:_expand", "GPTQ desc_act:bfloat16:90:_reorder"),
    ],
)


@pytest.fixture(scope="module")
def printed():
    return printed_by(JOBS)


def test_every_kernel_fits_its_card_and_waits_before_it_writes(printed):
    for kernel in compiled(printed):
        assert kernel["shared"] <= SHARED_BYTES[int(kernel["job"].split(":")[2])], kernel
        assert kernel["spilled"] <= 128 and not kernel["serialized"], kernel
        assert kernel["early"] == kernel["waits_before_writing"], kernel
        if kernel["name"].startswith("_multiply"):
            assert kernel["tensor_cores"] == ("float32" not in kernel["job"]), kernel


def test_every_bucket_and_matrix_of_a_layout_runs_on_four_products(printed):
    variants = next(line["variants"] for line in printed if line["job"].startswith("AWQ"))
    assert [count for name, count in variants.items() if name.startswith("_multiply")] == [1, 1, 1, 1]


def test_weights_are_prefetched_and_then_unpacked_in_registers(printed):
    for kernel in compiled(printed, job="bfloat16"):
        if kernel["name"].startswith("_multiply"):
            assert kernel["copies_in_flight"] and 16 in kernel["copied_bytes"], kernel
            # Blackwell's newer products take no operand from registers.
            assert kernel["blackwell_products"] or not kernel["exchanges_in_loops"], kernel


def test_a_multiprocessor_holds_the_programs_that_a_4_bit_decode_is_split_for(printed):
    assert programs_at_once(compiled(printed, "_multiply/8", "AWQ")[0]) >= 8


@only_in_full
def test_the_first_kernel_after_prepare_does_not_start_early(printed):
    assert not any(kernel["early"] for kernel in compiled(printed, "_expand"))
