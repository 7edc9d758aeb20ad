"""The programs that .ci/tools installs. They get no proxy, credentials or settings from the user's environment."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    found = shutil.which(name, path=ROOT / ".tools" / "bin") or shutil.which(name)
    return found or pytest.fail(f"{name} is missing; run .ci/tools", pytrace=False)


def run(name, *arguments, text=None):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, cwd=ROOT, env={})


def output(name, *arguments, text=None):
    done = run(name, *arguments, text=text)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def running(name, folder, flags):
    """Gives a function that fails, with the program's log, if it has ended."""
    log = folder / f"{name}.log"
    command = [program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, env={}, stdout=file, stderr=file) as process:

        def check():
            assert process.poll() is None, log.read_text()[-3000:]

        try:
            yield check
        finally:
            process.kill()
