"""Two workers share the tests. Without a card, `gpu` tests are skipped and Triton runs in its interpreter."""

import os

import pytest
import torch

from tests.counts import FULL_VARIABLE

HAS_GPU = torch.cuda.device_count() > 0

if not HAS_GPU:
    # Triton reads this as each kernel is defined, so it is set before any test module is imported.
    os.environ["TRITON_INTERPRET"] = "1"


torch.set_num_threads(1)  # its idle threads spin, on the core that the other worker needs


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="take every seed, prompt and card, not the usual few")


def pytest_configure(config):
    if config.getoption("full"):
        os.environ[FULL_VARIABLE] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a fixture, or the one GPU, stay on one worker and in their order."""
    for item in items:
        folder = item.path.parent.name
        group = (
            "gpu"
            if item.get_closest_marker("gpu")
            else folder
            if folder == "deployments"
            else f"{folder}-{item.path.stem}"
        )
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA card")
