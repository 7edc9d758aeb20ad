"""The `degas` command, apart from `serve`."""

import subprocess
import sys

from click.testing import CliRunner

from deployments.cli import main
from tests.deployments.server import DEGAS


def test_help_imports_nothing_heavy():
    for command in ([], ["serve"], ["generate"], ["bench", "bubble"]):
        run = subprocess.run([sys.executable, "-X", "importtime", *DEGAS, *command, "--help"], capture_output=True)
        imported = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
        assert run.stdout.startswith(b"Usage: degas") and "click" in imported
        assert not imported & {"torch", "ray", "pydantic", "huggingface_hub"}


def test_generate_prints_the_answer_alone(model_folder):
    flags = ["--temperature", "0", "--stop", ".", "--kv-cache-tokens", "256", "--max-num-seqs", "1"]
    result = CliRunner().invoke(main, ["generate", str(model_folder), "-", *flags], "What is the capital of France?")
    assert (result.exit_code, result.stdout) == (0, "The capital of France is Paris\n")
    assert "loading" in result.stderr


def test_generate_says_when_it_is_simulated_and_names_a_bad_setting(model_folder):
    command = ["generate", str(model_folder), "Hi", "--raw", "--device", "simulated", "--top-p", "3"]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 1 and "the device is simulated" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: top_p is 3.0")
