"""The engine process: a replica's child that runs nothing but the loop.

`python -m engine.process FD [ARENA]` talks over the socket FD in frames of a 4-byte big-endian length and a pickle.
It reads an EngineConfig, then Work. It writes lines of progress, then its EngineInfo, then Results and Stats,
and a History when asked. If it cannot start or go on, its last message is a DegasError.
It ends when the other side closes.
ARENA is the descriptor of the shared memory in which the visuals of its requests are stored.
"""

import gc
import os
import select
import signal
import sys
import threading
import traceback
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from time import perf_counter
from typing import TYPE_CHECKING

from engine.errors import DegasError, RequestError
from engine.messages import Finish, Results
from engine.request import Request, Work
from engine.vision.arena import Arena

if TYPE_CHECKING:
    from engine.pipeline.loop import Loop

STATS_PERIOD = 0.25
# Checking a request takes time in its size, so a burst is taken in over several ticks: about a millisecond in each.
_TOKENS_PER_TICK, _TOKENS_PER_REQUEST = 16_384, 512


class Inbox:
    def __init__(self, loop: "Loop", parent: Connection, arena: Arena | None) -> None:
        self.requests: OrderedDict[int, Request] = OrderedDict()  # received, and not yet in the loop
        self._loop, self._parent, self._arena = loop, parent, arena

    def receive(self) -> None:
        work: Work = self._parent.recv()
        self.requests.update((request.id, request) for request in work.requests)
        for aborted in work.aborts:
            self.requests.pop(aborted, None)
            self._loop.abort(aborted)
        if self._arena and work.aborts:
            self._parent.send(Results(aborted=list(work.aborts)))
        if work.history_seconds:
            self._parent.send(self._loop.timeline.history(work.history_seconds))

    def hand_over(self) -> None:
        budget = _TOKENS_PER_TICK
        while self.requests and budget > 0:
            _, request = self.requests.popitem(last=False)
            budget -= _TOKENS_PER_REQUEST + len(request.prompt) + len(request.params.allowed_token_ids or ())
            try:
                self._loop.add(replace(request, visuals=self._arena.load(request.visuals)) if self._arena else request)
            except RequestError as error:
                self._parent.send(Results(finishes=[Finish(request.id, "error", str(error))]))


def serve(loop: "Loop", parent: Connection, arena: Arena | None) -> None:
    inbox, readable = Inbox(loop, parent, arena), select.poll()
    readable.register(parent, select.POLLIN)
    stats_due = 0.0
    while True:
        if (now := perf_counter()) >= stats_due:
            stats = loop.stats()
            parent.send(replace(stats, waiting=stats.waiting + len(inbox.requests)))
            stats_due = now + STATS_PERIOD
        timeout = 0 if loop.has_work or inbox.requests else 1000 * (stats_due - now)
        while readable.poll(timeout):
            loop.phases.enter("receive")
            inbox.receive()
            timeout = 0
        inbox.hand_over()
        if not loop.has_work:
            loop.phases.enter("idle")
        elif results := loop.tick():
            parent.send(results)


def _die_with(parent: Connection) -> None:
    """Also while loading, or stuck in a device's wait, when the loop is not reading the socket."""
    hang_up = select.poll()
    hang_up.register(parent, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides
    parent = Connection(int(sys.argv[1]))
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    try:
        from engine.pipeline.startup import start

        loop = start(parent.recv(), parent.send)
        arena = Arena(int(sys.argv[2]), loop.info.vision) if loop.info.vision and sys.argv[2:] else None
        gc.collect()
        gc.freeze()  # a full collection over torch's objects would stall the loop for tens of milliseconds
        parent.send(loop.info)
        serve(loop, parent, arena)
    except (EOFError, ConnectionError):
        os._exit(0)
    except Exception as error:
        if not isinstance(error, DegasError):
            traceback.print_exc()
            error = DegasError(f"the engine failed: {type(error).__name__}: {error}")
        with suppress(OSError):
            parent.send(DegasError(str(error)))
        os._exit(1)  # after a device fault, an orderly exit can hang


if __name__ == "__main__":
    main()
