"""Quick and always the same by default. Longer: `pytest tests/fuzz --hypothesis-profile long --hypothesis-seed 1`."""

from hypothesis import settings

from tests.deployments.conftest import model_folder, thinking_folder  # noqa: F401

settings.register_profile("long", max_examples=2000)
