"""The threads that play tapes."""

import ctypes
import threading
from ctypes import c_int, c_int64, c_void_p

import torch

from engine.kernels.cpu import player
from engine.kernels.cpu.compiler import compiled
from engine.kernels.cpu.tape import Tape

# Members sleep on the interpreter's plain locks, which are portable and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Team:
    """The thread that calls `play` is one of the members. One thread at a time may call."""

    def __init__(self, members: int) -> None:
        self._play = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_void_p)(
            compiled(player.play, ("int64", "int", "int64")).address
        )
        self._dismiss = ctypes.CFUNCTYPE(None, c_void_p)(compiled(player.dismiss, ("int64",)).address)
        self._scratch = torch.empty(members, 0)
        state = torch.zeros(player.SEATS + members * player.SEAT, dtype=torch.int64)  # torch aligns to a cache line
        self._state, self._address = state.numpy(), state.data_ptr()
        self._state[player.MEMBERS] = members
        for word, function in [
            (player.YIELD, ctypes.CDLL(None).sched_yield),
            (player.ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock),
            (player.RELEASE, ctypes.pythonapi.PyThread_release_lock),
        ]:
            self._state[word] = ctypes.cast(function, c_void_p).value
        self._locks = [_new_lock() for _ in range(members)]
        for member, lock in enumerate(self._locks):
            _acquire(lock, 1)
            self._state[player.SEATS + member * player.SEAT + player.LOCK] = lock
        self._threads = [
            threading.Thread(target=self._assist, args=[member], name=f"degas-kernels-{member}", daemon=True)
            for member in range(1, members)
        ]
        for thread in self._threads:
            thread.start()

    def play(self, tape: Tape) -> None:
        """Returns when the tape has been played. The GIL is free meanwhile."""
        if self._scratch.shape[1] < tape.scratch:
            self._scratch = torch.empty(len(self._scratch), -(-tape.scratch // 1024) * 1024, dtype=torch.float32)
            self._state[player.SCRATCH] = self._scratch.data_ptr()
            self._state[player.SCRATCH_BYTES] = self._scratch[0].nbytes
        self._play(self._address, 0, tape.address)

    def close(self) -> None:
        self._dismiss(self._address)
        for thread in self._threads:
            thread.join()
        while self._locks:
            _free_lock(self._locks.pop())

    def _assist(self, member: int) -> None:
        self._play(self._address, member, None)
