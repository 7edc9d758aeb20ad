"""Without a card, `gpu` tests are skipped and Triton's kernels run in its interpreter."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.device_count() > 0

if not HAS_GPU:
    # Triton reads this as each kernel is defined, so it is set before any test module is imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA card")
