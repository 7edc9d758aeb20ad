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
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from time import perf_counter
from typing import TYPE_CHECKING

from engine.errors import DegasError, RequestError
from engine.messages import Finish, Results
from engine.request import Work
from engine.vision.arena import Arena

if TYPE_CHECKING:
    from engine.pipeline.loop import Loop

STATS_PERIOD = 0.25


def serve(loop: "Loop", parent: Connection, arena: Arena | None) -> None:
    inbox = select.poll()
    inbox.register(parent, select.POLLIN)
    stats_due = 0.0
    while True:
        if (now := perf_counter()) >= stats_due:
            parent.send(loop.stats())
            stats_due = now + STATS_PERIOD
        if inbox.poll(0 if loop.has_work else 1000 * (stats_due - now)):
            loop.phases.enter("receive")
            _apply(parent.recv(), loop, parent, arena)
            while inbox.poll(0):
                _apply(parent.recv(), loop, parent, arena)
        if not loop.has_work:
            loop.phases.enter("idle")
        elif results := loop.tick():
            parent.send(results)


def _apply(work: Work, loop: "Loop", parent: Connection, arena: Arena | None) -> None:
    for request in work.requests:
        try:
            loop.add(replace(request, visuals=arena.load(request.visuals)) if arena else request)
        except RequestError as error:
            parent.send(Results(finishes=[Finish(request.id, "error", str(error))]))
    for aborted in work.aborts:
        loop.abort(aborted)
    if work.history_seconds:
        parent.send(loop.timeline.history(work.history_seconds))
    if arena and work.aborts:
        parent.send(Results(aborted=list(work.aborts)))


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
