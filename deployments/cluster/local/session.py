"""Ending the cluster's processes. They share one Unix session, which outlives any of them and holds no stranger."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs: a container's first process may never reap them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> None:
    """Collect every child that has ended. Popen.poll() then reports its own as ended too."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def end(session: int, patience: float = 20) -> None:
    """Kill every process of `session` but the caller. Nothing in it has state worth saving."""
    deadline = time.monotonic() + patience
    # Again and again, since a process may fork between the listing and the signal.
    while (members := _members(session)) and time.monotonic() < deadline:
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    reap()


def end_with_input(on_input: Callable[[], None] = lambda: None, at_end: Callable[[], None] = lambda: None) -> None:
    """For a session's leader: once its standard input closes, the whole session ends, this process last."""

    def follow() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            on_input()
        end(os.getpid())
        at_end()
        os.killpg(0, signal.SIGKILL)  # this process, and whatever its main thread has started since

    threading.Thread(target=follow, daemon=True).start()


def _members(session: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid in (0, os.getpid()) or os.getsid(pid) != session:
                continue
            process = psutil.Process(pid)
            # A process whose other threads are still exiting reads as a zombie, but cannot be reaped yet.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                members.append(pid)
    return members
