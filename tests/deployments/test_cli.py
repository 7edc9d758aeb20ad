"""The `degas` command, wherever it starts no server."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from PIL import Image

from deployments.cli import main
from tests.engine.models.moondreams import save_moondream


def test_help_of_every_command_imports_nothing_heavy():
    code = """
import sys, click
from deployments.cli import main

def show(command, context):
    print(command.get_help(context))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        show(inner := command.get_command(context, name), click.Context(inner, context, name))

show(main, click.Context(main, info_name="degas"))
print(*sys.modules, file=sys.stderr)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert all(f"Usage: degas {name}" in run.stdout for name in ("serve", "top", "bench bubble")), run.stderr
    heavy = {"torch", "ray", "pydantic", "huggingface_hub", "numba", "matplotlib", "aiohttp", "tokenizers", "PIL"}
    assert not heavy & set(run.stderr.split())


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


@pytest.fixture(scope="module")
def look(tmp_path_factory):
    """`degas generate` on a small random Moondream that likes to point, in a folder with a grey picture."""
    folder = tmp_path_factory.mktemp("look")
    model = save_moondream(tmp_path_factory.mktemp("moondream"), favour={0: -9, 5: 9})
    Image.new("RGB", (300, 200), "grey").save(folder / "in.png")
    flags = ["--kernels", "reference", "--kv-cache-tokens", "2048", "--max-num-seqs", "1", "--max-tokens", "6"]
    flags += ["--image", str(folder / "in.png"), "--detail", "low", "--temperature", "0"]
    return folder, lambda *words: CliRunner().invoke(main, ["generate", str(model), *map(str, words), *flags])


def test_generate_prints_a_skills_points_and_draws_them_there(look):
    folder, generate = look
    result = generate("cat", "--skill", "point", "--draw", folder / "out.png")
    points, drawn = json.loads(result.stdout)["points"], Image.open(folder / "out.png")
    assert points and drawn.size == (300, 200)
    assert all(drawn.getpixel((int(each["x"] * 299), int(each["y"] * 199))) != (128, 128, 128) for each in points)


def test_generate_captions_an_image_alone_and_answers_a_prompt_about_it(look):
    _, generate = look
    alone, caption, asked = generate(), generate("--skill", "caption"), generate("What is it?")
    assert (alone.exit_code, asked.exit_code) == (0, 0), alone.stderr + asked.stderr
    assert alone.stdout == caption.stdout and "token limit" in asked.stderr


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("generate m", "give a PROMPT"),
        ("generate m --skill point --image in.png", "needs its object"),
        ("generate m cat --skill detect", "takes one --image"),
        ("generate m cat --skill point --image in.png --top-k 0", "--top-k does not apply"),
        ("generate m --image in.png --draw out.png", "--draw needs --skill"),
        ("generate m cat --skill point --image in.png --draw in.png", "would overwrite"),
        ("generate m cat --skill point --image in.png --draw nowhere/out.png", "not a folder"),
        ("generate m --image degas.yaml", "degas.yaml: "),
        ("serve", "give a MODEL, or a file"),
        ("serve m --config degas.yaml", "MODEL cannot go with --config"),
        ("serve --config degas.yaml --replicas 2", "--replicas cannot go with --config"),
        ("serve --config degas.yaml", "unknown key 'replica'"),
        ("serve --config absent.yaml", "absent.yaml: cannot be read"),
        ("serve m --replicas 2 --max-replicas 3", "give only one"),
        ("serve m --target-ttft nan", "target_ttft is nan"),
        ("serve m --allowed-media-domains a.example,https://b.example/x", "b.example"),
    ],
)
def test_mistake_is_refused_before_anything_is_loaded(tmp_path, monkeypatch, command, complaint):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("in.png")
    (tmp_path / "degas.yaml").write_text("models: [{model: m, replica: 2}]")
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code in (1, 2) and complaint in result.stderr.splitlines()[-1]
