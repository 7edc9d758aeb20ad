"""The Triton kernels, compiled down to machine code for cards that need not be there. `-rP` shows what they use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The most shared memory that a program may have. Too much fails only when a card loads the kernel.
SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}
ATTENTION = {"_attend_chunks", "_attend_splits", "_attend_crops"}
# The kernels that have several variants, and how many variants there are in all.
VARIANTS = {
    "smolvlm-256m": ({"_rms_norm": 2, "_gather": 2}, 24),  # with an update and without; two widths
    "llama-8b": ({"_rms_norm": 2}, 17),
    "moondream2": ({"_layer_norm": 3, "_gather": 2, "_gelu": 2}, 26),
    "qwen3-0.6b": ({"_rms_norm": 2, "_gather": 2}, 18),  # its attention is wider than the model
}
# Each card gets each kernel once: from its first model, or else from its second. Attention is most of the time.
# Its large heads go to the card with the least shared memory, and to the H100.
JOBS = [
    *("smolvlm-256m:bfloat16:80", "moondream2:bfloat16:80"),
    *("qwen3-0.6b:float16:89", "moondream2:bfloat16:89"),
    *("llama-8b:bfloat16:90", "moondream2:bfloat16:90"),
    *("moondream2:bfloat16:100", "llama-8b:bfloat16:100"),
    "llama-8b:float32:89:_attend_splits",
]


@pytest.fixture(scope="module")
def printed():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # less for the compiler to do
    command = [sys.executable, "-m", "tests.engine.kernels.compiling", *JOBS]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("shape", VARIANTS)
def test_every_bucket_runs_on_one_set_of_kernels(printed, shape):
    variants = next(line["variants"] for line in printed if line["job"].startswith(shape))
    assert ({name: count for name, count in variants.items() if count > 1}, sum(variants.values())) == VARIANTS[shape]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits_the_card(printed, capability):
    kernels = [line for line in printed if "name" in line and line["job"].split(":")[2] == str(capability)]
    assert {kernel["name"] for kernel in kernels} == {name for line in printed for name in line.get("variants", ())}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        if "float32" in kernel["job"]:
            assert not kernel["tensor_cores"], kernel  # they would round to TF32
        else:
            assert kernel["tensor_cores"] == (kernel["name"] in ATTENTION), kernel
            assert kernel["spilled"] <= 128, kernel  # bytes for each thread
