from tests.engine.text.conftest import load, oracle  # noqa: F401
