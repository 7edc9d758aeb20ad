"""How many seeds, prompts or cards a test takes: a few by default, and all of them under `pytest --full`."""

import os

import pytest

# An environment variable, so that workers and the processes that tests start agree.
FULL_VARIABLE = "DEGAS_TEST_FULL"


def usually(few, *, full):
    """As in `range(usually(20, full=60))`."""
    return full if os.environ.get(FULL_VARIABLE) else few


only_in_full = pytest.mark.only_in_full
