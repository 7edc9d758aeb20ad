import json
import shutil

import pytest

from engine.checkpoint.hub import locate
from tests.deployments.server import MODEL, Server


@pytest.fixture(scope="session")
def model_folder():
    """Downloaded here, so that the servers can run offline."""
    return locate(MODEL, weights=True)


@pytest.fixture(scope="package")
def real(model_folder, tmp_path_factory):
    """SmolLM2 on the CPU, started beside files that would break it if they were imported."""
    folder = tmp_path_factory.mktemp("real")
    for name in ("engine.py", "deployments.py", "ray.py"):
        (folder / name).write_text("raise SystemExit('the working folder was imported from')\n")
    with Server(folder, "--device", "cpu", "--max-model-len", "2048", "--kv-cache-tokens", "16384") as server:
        yield server.ready()


@pytest.fixture
def client(real):
    return real.client


@pytest.fixture(scope="session")
def thinking_folder(model_folder, tmp_path_factory):
    """SmolLM2 without weights, and with a template that can open a thought as Qwen3's does."""
    folder = tmp_path_factory.mktemp("thinker")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(model_folder / name, folder)
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template + "{% if enable_thinking %}<think>\n{% endif %}")
    return folder
