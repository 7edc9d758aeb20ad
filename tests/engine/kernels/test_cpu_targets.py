"""Code for other processors, and the cache of compiled code. Both are fixed at import, so these use processes."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import engine
from engine.kernels.cpu.target import describe

OPERATIONS = str(Path(__file__).with_name("test_cpu_operations.py"))
BFLOAT16_PRODUCTS = "(test_linear and dtype1) or (test_attention and dtype1)"
RERUN = """
import dataclasses, sys, pytest
from engine.kernels.cpu import target
target.TARGET = dataclasses.replace(target.TARGET, **{changes})
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", {path!r}, "-k", {tests!r}]))
"""
COMPILE = """
from engine.kernels.cpu import compiler, player
print(compiler.compiled(player.dismiss, ("int64",)).cache_hits)
"""


def python(code, folder=None, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("triple", "features"), [("x86_64-unknown-linux-gnu", "+avx,+avx512f"), ("aarch64-unknown-linux-gnu", "+neon")]
)
def test_the_tiles_of_other_processors_give_the_same_results(triple, features):
    other = describe(triple, features)
    changes = {"sums": other.sums, "tile_rows": other.tile_rows} | ({} if other.x86 else {"x86": False})
    python(RERUN.format(changes=changes, path=OPERATIONS, tests=BFLOAT16_PRODUCTS))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for the first x86-64 processors")
def test_the_kernels_run_without_avx_fma_or_float16_instructions():
    tests = f"{BFLOAT16_PRODUCTS} or (test_linear and dtype2) or test_conversions or test_silu or test_sampler"
    python(RERUN.format(changes={}, path=OPERATIONS, tests=tests), NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")


def test_compiled_code_is_cached_outside_a_read_only_package_until_any_kernel_file_changes(tmp_path):
    shutil.copytree(Path(engine.__file__).parent, tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__"))
    package = tmp_path / "engine/kernels/cpu"
    blocked = package / "__pycache__"
    blocked.touch()  # a file in the folder's place stops even root, which permissions would not

    def hits(home):
        return int(python(COMPILE, tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home), NUMBA_CACHE_DIR=""))

    assert [hits(tmp_path), hits(tmp_path)] == [0, 1]
    with (package / "atomics.py").open("a") as file:
        file.write("# changed\n")
    assert hits(tmp_path) == 0
    assert hits(blocked) == 0, "with nowhere to write, it still compiles"
