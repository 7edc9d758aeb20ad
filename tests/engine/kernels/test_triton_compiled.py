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
JOBS = [
    ("smollm2-135m", "bfloat16", 80),
    ("llama-8b", "bfloat16", 89),
    ("qwen3-0.6b", "bfloat16", 90),
    ("qwen2.5-7b", "bfloat16", 100),
    ("llama-8b", "float16", 89),
    ("llama-8b", "float32", 89),
]


@pytest.mark.parametrize(("shape", "dtype", "capability"), JOBS)
def test_every_bucket_runs_on_one_set_of_kernels_that_fits_the_card(shape, dtype, capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.kernels.compiling", f"{shape}:{dtype}:{capability}"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    variants = Counter(kernel["name"] for kernel in kernels)
    assert variants.pop("_rms_norm") == 2  # with an update and without
    assert list(variants.values()) == [1] * 15
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
    on_tensor_cores = {kernel["name"] for kernel in kernels if kernel["tensor_cores"]}
    if dtype == "float32":
        assert on_tensor_cores == set()  # they would round to TF32
    else:
        assert on_tensor_cores == {"_attend_chunks", "_attend_splits"}
        assert [kernel for kernel in kernels if kernel["spilled"] > 128] == []  # bytes for each thread
