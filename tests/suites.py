"""The slow suites that .ci/run leaves out if they have passed on the same inputs.

`python -m tests.suites NAME` prints a digest of a suite's inputs, or fails if it cannot know them. Every file of the
checkout is an input unless it is listed here as unread, so a new folder makes a suite run rather than be left out.
"""

import hashlib
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Suite(NamedTuple):
    tests: tuple[str, ...]
    unread: tuple[str, ...]  # how the paths begin that it neither imports nor reads
    tools: tuple[str, ...] = ()  # patterns in .tools/, for the files that tell what is installed there


_PROSE = ("docs/", "CHANGELOG.md", "benchmarks/", "tests/benchmarks/")
_SERVER = (
    *("deployments/", "autoscaling/", "dashboards/", "k8s/"),
    *("tests/deployments/", "tests/autoscaling/", "tests/cluster/", "tests/operations/", "tests/fuzz/"),
)
SUITES = {
    "operations": Suite(
        ("tests/operations", "tests/test_install.py"),
        (*_PROSE, "tests/engine/", "tests/gpu/", "tests/autoscaling/", "tests/fuzz/"),
        ("bin/prom*", "conda/conda-meta/*.json"),
    ),
    "kernels": Suite(("tests/engine/kernels",), _PROSE + _SERVER),
}


def digest(suite: Suite, root: Path = ROOT) -> str:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=root, text=True).split("\0")[:-1]
    if "pyproject.toml" not in names:
        raise SystemExit(f"git does not list the files of {root}")
    files = {name: root / name for name in names if not name.startswith(suite.unread)}
    files |= {str(path.relative_to(root)): path for each in suite.tools for path in root.glob(f".tools/{each}")}
    contents = {name: _content(path) for name, path in sorted(files.items()) if path.exists()}
    return hashlib.sha256(repr((contents, _surroundings())).encode()).hexdigest()


def _content(path: Path) -> object:
    if path.parent.name == "conda-meta":  # its name has the version and the build, and its text the checkout's path
        return None
    return hashlib.sha256(path.read_bytes()).hexdigest(), os.access(path, os.X_OK)


def _surroundings() -> list[object]:
    """What a test meets outside the checkout: packages, models, the processor, the cards and settings."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    hub = Path(os.environ.get("HF_HUB_CACHE", Path(os.environ.get("HF_HOME", cache / "huggingface"), "hub")))
    crds = Path(folder).glob("*.yaml*") if (folder := os.environ.get("DEGAS_TEST_CRDS")) else ()
    processors = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    return [
        (sys.version, platform.platform()),
        sorted(f"{each.name} {each.version}" for each in distributions()),
        sorted(path.read_text() for path in hub.glob("models--*/refs/main")),
        sorted(path.read_bytes() for path in crds),
        sorted(set(re.findall(r"^(?:flags|Features)\s*:.*", processors, re.MULTILINE))),
        sorted(path.name for path in Path("/dev").glob("nvidia*")),
        sorted(each for each in os.environ.items() if re.match("PYTEST_|DEGAS_|NUMBA_|TRITON_|CUDA_", each[0])),
    ]


if __name__ == "__main__":
    print(digest(SUITES[sys.argv[1]]))
