"""Where cores are short, a gateway or a replica should wait rather than an engine, whose GPU would wait with it."""

import contextlib
import os
import sys

import psutil

from deployments.config.classes import ServerConfig

_NICENESS = 10


def engines_go_first(config: ServerConfig) -> bool:
    """Not if one runs on the CPU: it always wants every core, and nothing else would get any."""
    return all(model.engine.device != "cpu" for model in config.models)


def give_way() -> None:
    """Lower this process's priority, which needs no privilege. Children that it already has keep theirs."""
    if sys.platform == "linux":  # where each thread has a priority, and hands it to those that it starts
        for thread in psutil.Process().threads():
            with contextlib.suppress(OSError):  # it has ended, or is lower already
                os.setpriority(os.PRIO_PROCESS, thread.id, _NICENESS)
