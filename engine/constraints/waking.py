"""How a grammar's process waits for the loop, where cores are short.

Linux wakes a socket's reader on the writer's core, expecting the writer to sleep. But the loop has other grammars to
ask, and they should run side by side. A process that a signal wakes stays where it is.
"""

import fcntl
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from engine.constraints.process import Channel


class SignalledChannel(Channel):
    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        _signal_when_readable(end)

    def receive(self) -> Any:
        while not self.poll(0):
            signal.sigwait([signal.SIGIO])  # a hang-up sends it too
        return super().receive()


def sockets_can_signal() -> bool:
    """Some sandboxes take the option and send nothing. This blocks the signal, for later threads and forks too."""
    if sys.platform != "linux":
        return False
    signal.signal(signal.SIGIO, lambda *_: None)  # by default it ends the process
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    reader, writer = socket.socketpair()
    with reader, writer, suppress(OSError):
        _signal_when_readable(reader)
        writer.send(b".")
        if signal.sigtimedwait([signal.SIGIO], 0):
            writer.close()
            return signal.sigtimedwait([signal.SIGIO], 0) is not None
    return False


def _signal_when_readable(end: socket.socket) -> None:
    fcntl.fcntl(end, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(end, fcntl.F_SETFL, fcntl.fcntl(end, fcntl.F_GETFL) | os.O_ASYNC)
