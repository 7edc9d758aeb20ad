"""The Triton kernels, compiled down to machine code for cards that need not be there. `-rP` shows what they use."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The most shared memory that a program may have. Too much fails only when a card loads the kernel.
SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}
ATTENTION = {"_attend_chunks", "_attend_splits", "_attend_crops"}
# (shape, dtype, capability): the kernels that have several variants, and how many kernels there are in all
WHOLE_MODELS = {
    ("smolvlm-256m", "bfloat16", 80): ({"_rms_norm": 2, "_gather": 2}, 24),  # with an update and without; two widths
    ("llama-8b", "float16", 89): ({"_rms_norm": 2}, 17),
    ("moondream2", "bfloat16", 90): ({"_layer_norm": 3, "_gather": 2, "_gelu": 2}, 26),
    ("qwen3-0.6b", "bfloat16", 100): ({"_rms_norm": 2}, 17),
}
# Only attention comes near a card's limits, or is compiled very differently for each.
ATTENTION_ONLY = [
    *(f"moondream2:bfloat16:{capability}:_attend_crops" for capability in (80, 89, 100)),
    *(f"smolvlm-256m:bfloat16:{capability}:_attend_crops" for capability in (89, 90, 100)),
    "moondream2:float32:89:_attend_crops",
    "llama-8b:float32:89:_attend",
    "qwen2.5-7b:bfloat16:90:_attend",
]


def compiled(*jobs):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.kernels.compiling", *jobs]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_fits(kernel):
    _, dtype, capability, *_ = kernel["job"].split(":")
    assert kernel["shared"] <= SHARED_BYTES[int(capability)], kernel
    if dtype == "float32":
        assert not kernel["tensor_cores"], kernel  # they would round to TF32
    else:
        assert kernel["tensor_cores"] == (kernel["name"] in ATTENTION), kernel
        assert kernel["spilled"] <= 128, kernel  # bytes for each thread


@pytest.mark.parametrize(("shape", "dtype", "capability"), WHOLE_MODELS)
def test_every_bucket_runs_on_one_set_of_kernels_that_fits_the_card(shape, dtype, capability):
    kernels = compiled(f"{shape}:{dtype}:{capability}")
    several = {name: count for name, count in Counter(kernel["name"] for kernel in kernels).items() if count > 1}
    assert (several, len(kernels)) == WHOLE_MODELS[shape, dtype, capability]
    for kernel in kernels:
        assert_fits(kernel)


def test_attention_fits_the_other_cards():
    kernels = compiled(*ATTENTION_ONLY)
    assert {kernel["job"] for kernel in kernels} == set(ATTENTION_ONLY)
    for kernel in kernels:
        assert_fits(kernel)
