"""Lines for the operator, sent from any process of the cluster to the terminal of `degas serve`."""

import contextlib
import logging
import os
import socket
from typing import Literal

SOCKET_VARIABLE = "DEGAS_NOTICES"
MAX_BYTES = 2000  # the largest datagram that every Unix carries

Kind = Literal[
    "progress",
    "warning",
    "up",  # a replica started
    "down",  # a replica could not start
    "binding",  # the server's port is about to be taken
    "ready",  # the application is deployed
    "drained",  # no request is running, and none is let in
    "crash",  # the cluster cannot go on
]


def tell(kind: Kind, text: str = "") -> None:
    """Never raises. Without a supervisor the line goes to Serve's log alone."""
    level = logging.WARNING if kind in ("warning", "down", "crash") else logging.INFO
    logging.getLogger("ray.serve").log(level, "%s: %s", kind, text)
    if path := os.environ.get(SOCKET_VARIABLE):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.settimeout(0 if kind == "progress" else 1)  # the queue is short, and only progress may be lost
            connection.sendto(f"{kind} {text}".encode(errors="replace")[:MAX_BYTES], path)


def receive(connection: socket.socket) -> tuple[str, str]:
    kind, _, text = connection.recv(MAX_BYTES).decode(errors="replace").partition(" ")
    return kind, text
