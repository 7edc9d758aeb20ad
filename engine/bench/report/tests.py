"""The checkout's `gpu` tests. Most of their time is compiling, so they run on every core."""

import os
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from engine.bench.report.document import Say
from engine.bench.report.scales import Scale
from engine.devices.interface import Device
from engine.errors import DegasError

_FOLDER = Path(__file__).parents[3] / "tests" / "gpu"
_WORKER_BYTES = 4 * 2**30  # of the card
_LISTED_FAILURES = 40


def run(device: Device, scale: Scale, say: Say) -> None:
    _run(device, say, "-k", "not test_kernels")


def run_kernels(device: Device, scale: Scale, say: Say) -> None:
    """Apart, since they compile hundreds of variants and would take the others' time."""
    _run(device, say, "-k", "test_kernels")


def _run(device: Device, say: Say, *selection: str) -> None:
    if device.kind != "cuda":
        say(f"These tests need a GPU, and have no meaning on the {device.kind} device.")
    elif not _FOLDER.is_dir():
        say("Not run: the tests come with a checkout of Degas, and this is an installed package.")
    elif not find_spec("pytest"):
        say("Not run: pytest is not installed.")
    else:
        workers = min(len(os.sched_getaffinity(0)), device.cache_bytes() // _WORKER_BYTES)
        run_folder(_FOLDER, workers if find_spec("xdist") else 1, say, *selection)


def run_folder(folder: Path, workers: int, say: Say, *selection: str) -> None:
    import pytest

    outcomes = _Outcomes(say)
    options = [str(folder), "-q", "--tb=short", "--disable-warnings", "-o", "addopts=", "-p", "no:cacheprovider"]
    options += selection
    parallel = ["-n", str(workers), "--dist", "worksteal"] if workers > 1 else []
    statuses = [
        pytest.main([*options, *parallel, "-m", "not whole_card"], [outcomes]),
        pytest.main([*options, "-m", "whole_card"], [outcomes]),
    ]
    say({outcome: outcomes.counts[outcome] for outcome in ("passed", "failed", "skipped")})
    if set(statuses) - {pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED} or not outcomes.counts["passed"]:
        raise DegasError("not all of the tests ran and passed")


class _Outcomes:
    """A pytest plugin. It tells of each failure at once, since time may run out."""

    def __init__(self, say: Say) -> None:
        self.counts: Counter[str] = Counter()
        self._say = say

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed and self.counts["failed"] <= _LISTED_FAILURES:
            error = report.longrepr.reprcrash.message if hasattr(report.longrepr, "reprcrash") else report.longrepr
            self._say({"failed test": report.nodeid, "error": str(error)[:400]})

    pytest_collectreport = pytest_runtest_logreport
