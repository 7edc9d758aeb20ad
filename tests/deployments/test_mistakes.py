"""The usual ways to go wrong. Each gives one line, before anything slow has started, and leaves no process."""

import os
import socket
import subprocess

import pytest
from click.testing import CliRunner

from deployments.cli import main
from engine.core import memory
from engine.kernels.cpu import machine
from tests.deployments.server import DEGAS, Server
from tests.engine.checkpoint.test_hub import MODEL, hub  # noqa: F401


@pytest.fixture(params=["serve", "generate"])
def complaint(request, tmp_path):
    """Runs the command, and returns its error."""

    def run(model, *flags, **variables):
        variables |= {"HF_HOME": str(tmp_path / "empty"), "CUDA_VISIBLE_DEVICES": "", "no_proxy": "127.0.0.1"}
        if request.param == "serve":
            with Server(tmp_path, *flags, model=model, env=variables) as server:
                assert "Ray" not in server.last_word() and "starting" not in server.output
                return server.last_word()
        command = [*DEGAS, "generate", model, "Hi", *flags]
        ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        (line,) = ran.stderr.splitlines()
        assert ran.returncode == 1 and line.startswith("Error: ")
        return line

    return run


@pytest.mark.parametrize(("model", "cause"), [("owner/modle", "check the spelling"), (MODEL, "is gated")])
def test_model_that_the_hub_will_not_give(complaint, hub, model, cause):  # noqa: F811
    hub.gated = True
    assert cause in complaint(model, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_OFFLINE="0")


def test_no_network(complaint):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "check the network" in complaint(MODEL, HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0")


def test_cuda_without_a_gpu(complaint):
    assert "needs a GPU" in complaint(MODEL, "--device", "cuda", HF_HUB_OFFLINE="1")


def test_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with Server(tmp_path, "--port", port) as server:
            assert f"port {port} is in use" in server.last_word() and "Ray" not in server.output


def test_replicas_that_do_not_fit_in_memory_together(tmp_path, model_folder):
    with Server(tmp_path, "--device", "cpu", "--replicas", "100000", "--dtype", "float32") as server:
        assert "too little memory: it takes 54,159.9 GB for weights" in server.last_word()  # 134,515,008 + 884,736


@pytest.mark.parametrize(
    ("available", "flags", "need"),
    [
        (300e6, [], "400 MB for the engine"),
        (500e6, ["--dtype", "float32"], "542 MB for weights"),
        (500e6, ["--kv-cache-tokens", "100000", "--max-num-seqs", "1"], "2.3 GB for the KV cache"),
    ],
)
def test_engine_that_does_not_fit_in_memory(model_folder, monkeypatch, available, flags, need):
    monkeypatch.setattr(machine, "available_memory", lambda: available)
    result = CliRunner().invoke(main, ["generate", str(model_folder), "Hi", "--device", "cpu", *flags])
    assert result.stderr.splitlines()[-1].startswith(f"Error: too little memory: it takes {need}, and")


def test_kills_for_lack_of_memory_are_read_from_the_system(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    assert memory.memory_kills() == 0
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/vmstat").write_text("pgfault 9\noom_kill 3\n")
    assert memory.memory_kills() == 3


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        *((f"{name} --url", "no answer from") for name in ("status", "top", "trace")),
        ("serve m --address", "cannot join a Ray cluster"),
    ],
)
def test_address_where_nothing_listens(command, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = CliRunner().invoke(main, [*command.split(), f"127.0.0.1:{closed.getsockname()[1]}"])
    assert result.exit_code == 1 and result.stderr.startswith(f"Error: {cause}") and result.stderr.count("\n") == 1


def test_address_auto_never_starts_a_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    result = CliRunner().invoke(main, ["serve", "m", "--address", "auto"])
    assert "'local' but must be auto, or the HOST:PORT" in result.stderr
