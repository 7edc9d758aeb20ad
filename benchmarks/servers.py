"""Servers that a benchmark starts on loopback, and ends."""

import contextlib
import http.client
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import psutil

from deployments.config import KEY_VARIABLE
from deployments.local.ports import free_ports

DEGAS = str(Path(sys.executable).with_name("degas"))

_START_SECONDS, _STOP_SECONDS = 900, 15


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def suspend(self) -> None:
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def resume(self) -> None:
        for process in reversed(self.family()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def serving(command: Sequence[object], variables: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Runs `command` with --host and --port, and yields once its /health answers."""
    (port,) = free_ports(1)
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE} | dict(variables or {})
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child,
    ):
        server = Server(f"http://127.0.0.1:{port}", psutil.Process(child.pid))
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _healthy(port):
                if child.poll() is not None or time.monotonic() > deadline:
                    ending = "\n".join(Path(log.name).read_text(errors="replace").splitlines()[-30:])
                    raise click.ClickException(f"{' '.join(words)} did not come up. Its output ends:\n{ending}")
                time.sleep(0.05)
            yield server
        finally:
            _end(server, child)


def _healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _end(server: Server, child: subprocess.Popen[bytes]) -> None:
    family = server.family()
    server.resume()
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_STOP_SECONDS)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
