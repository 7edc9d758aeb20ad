"""Running llama.cpp's programs."""

import subprocess
from pathlib import Path

import click


def run_program(program: Path, *arguments: object) -> str:
    """Returns what it printed, without its log."""
    if not program.is_file():
        raise click.ClickException(f"there is no program {program}")
    words = list(map(str, [program.absolute(), *arguments]))
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        ending = "\n".join(done.stderr.splitlines()[-10:])
        raise click.ClickException(f"{' '.join(words)} failed. Its output ends:\n{ending}")
    return done.stdout


def model_flags(gguf: Path, threads: int) -> list[object]:
    return ["-m", gguf, "-t", threads, "-tb", threads, "-ngl", 0]
