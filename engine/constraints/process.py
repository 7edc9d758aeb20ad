"""The processes of `engine.constraints.worker`, as the engine sees them.

A grammar's process shares a file with the engine: a header of one number, then lines of masks. At first the file holds
a pickled Order, and the header its length, until the process has read it. The process sends an Answer when it has
compiled, and one for each Ask. It counts the masks of an Ask in the header as it goes, so the count outlives it.
"""

import mmap
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.images.buffer import new_shared_file
from engine.protocol.layout import mask_words
from engine.protocol.request import Grammar

HEADER_BYTES = 64
MOST_MASKS = 1024  # in one Ask; the system commits only the lines that have been used

_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

Ask = tuple[list[tuple[int, list[int]]], list[int]]  # each reply's id and new tokens; the ids of replies that ended
Answer = tuple[str | None, int]  # an error, if any; the bytes that the process has grown by


class Order(NamedTuple):
    grammar: Grammar
    trial: bool  # follow it for some tokens before answering
    compile_seconds: float
    mask_seconds: float
    most_bytes: int


class Channel:
    """Pickles over a socket, which takes half the time of multiprocessing's Connection. The two ends take turns."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._reader = open(end.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._readable = select.poll()
        self._readable.register(end, select.POLLIN)

    def send(self, message: object) -> None:
        """Raises ConnectionError if the other end has closed."""
        self._socket.sendall(pickle.dumps(message))

    def poll(self, timeout: float) -> bool:
        """Whether a message or a hang-up comes within `timeout`."""
        return bool(self._readable.poll(1000 * timeout))

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError if the other end has closed."""
        return pickle.load(self._reader)

    def close(self) -> None:
        self._socket.close()


class ForkServer:
    """Runs while an engine uses it, and starts again if it was killed. Any thread may call it."""

    def __init__(self, tokenizer_json: Path, vocab: int, end_tokens: tuple[int, ...]) -> None:
        self.vocab = vocab
        self._arguments = [str(each) for each in (tokenizer_json, vocab, *end_tokens)]
        self._lock, self._users = threading.Lock(), 0

    def enter(self) -> None:
        with self._lock:
            if not self._users:
                self._start()
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stop()

    def fork(self, *descriptors: int) -> None:
        with self._lock:
            if self._process.poll() is not None:
                self._stop()
                self._start()
            socket.send_fds(self._socket, [b"."], descriptors)

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.constraints.worker", str(theirs.fileno()), *self._arguments],
                pass_fds=[theirs.fileno()],
                # It imports what this process would, and a process that forks must have no threads.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **_ONE_THREAD},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the engine's owner to handle
            )
        self._stop = weakref.finalize(self, _end, self._process, self._socket)


def _end(process: "subprocess.Popen[bytes]", ours: socket.socket) -> None:
    ours.close()
    process.kill()
    process.wait()


class GrammarProcess:
    """It has one thing to do at a time: first to compile, then each Ask."""

    def __init__(self, server: ForkServer, order: Order) -> None:
        """Raises OSError if the system has no room for it."""
        words, pickled = mask_words(server.vocab), pickle.dumps(order)
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            file = new_shared_file(HEADER_BYTES + max(MOST_MASKS * 4 * words, len(pickled)))
            try:
                memory = mmap.mmap(file, 0)
                self._header = memoryview(memory)[:HEADER_BYTES].cast("i")
                self._header[0], memory[HEADER_BYTES : HEADER_BYTES + len(pickled)] = len(pickled), pickled
                server.fork(theirs.fileno(), file)
            finally:
                os.close(file)
        lines = np.frombuffer(memory, np.int32, MOST_MASKS * words, HEADER_BYTES)
        self.masks: NDArray[np.int32] = lines.reshape(-1, words)

    @property
    def took_order(self) -> bool:
        """Valid until the first Ask."""
        return not self._header[0]

    @property
    def masks_done(self) -> int:
        return self._header[0]

    def ask(self, ask: Ask) -> None:
        """Raises ConnectionError if it is gone."""
        self._header[0] = 0
        self._channel.send(ask)

    def answer(self, timeout: float) -> Answer | None:
        """None if it is still at work after `timeout`. Raises EOFError or ConnectionError if it is gone."""
        answer: Answer | None = self._channel.receive() if self._channel.poll(timeout) else None
        return answer

    def close(self) -> None:
        self._channel.close()
