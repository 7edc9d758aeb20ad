"""Ray's Python processes, as forks of one that has imported what they need. A fresh one takes seconds to do that."""

import argparse
import json
import marshal
import os
import runpy
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from deployments.ray_compat.stub import SOCKET_VARIABLE


def start_server(on_start: Callable[[], None]) -> None:
    """Call it before this process has a thread or a connection. Off Linux a fork is not safe, and it does nothing.

    Whoever reaches the socket can run code, so it must lie in a private folder.
    """
    if sys.platform != "linux":
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.environ[SOCKET_VARIABLE])
        listener.listen()
        if os.fork():
            return
        on_start()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps them
        try:
            connection = _next_fork(listener)
        except BaseException:
            _end(failed=True)
    _become(connection)


def run(command: list[str]) -> None:
    """Run a script as Ray's setup_worker.py would. Of a runtime environment, Serve uses only the variables."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    setup, sys.argv = parser.parse_known_args(command)
    os.environ.update(json.loads(setup.context).get("env_vars") or {})
    runpy.run_path(sys.argv[0], run_name="__main__")


def _next_fork(listener: socket.socket) -> socket.socket:
    """Returns only in a fork, with the connection of the stub that asked for it."""
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            return connection
        connection.close()


def _become(connection: socket.socket) -> NoReturn:
    """`connection` stays open, and its end tells the stub that this process is gone."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)  # the raylet kills a worker's whole group
        for number, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(descriptor, number)
            os.close(descriptor)
        command, variables = marshal.loads(connection.makefile("rb").read())
        os.environ.clear()
        os.environ.update(variables)
        run(command)
    except SystemExit:
        pass
    except BaseException:
        _end(failed=True)
    _end(failed=False)


def _end(failed: bool) -> NoReturn:
    """A fork must never return into the code that started the server."""
    if failed:
        traceback.print_exc()
    os._exit(failed)
