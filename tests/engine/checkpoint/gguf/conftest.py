import pytest
from huggingface_hub import constants

from tests.engine.checkpoint.gguf.files import converted, vocabulary
from tests.engine.text.folders import qwen


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture(scope="package")
def words(tmp_path_factory):
    return vocabulary(qwen(tmp_path_factory.mktemp("words")), 400, "qwen2")


@pytest.fixture(scope="package")
def sound(words):
    """A Llama with scaled rotation."""
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    rope = {"rope_type": "llama3", "rope_theta": 5e5, **scaling}
    return converted(words, hidden_size=64, intermediate_size=64, num_attention_heads=2, rope_parameters=rope)[0]
