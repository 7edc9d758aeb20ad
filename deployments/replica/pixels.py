"""Which requests hold which cells of the arena, and the wait for room in it."""

import asyncio
from collections.abc import Iterable, Sequence

from engine.images.buffer import ImageBuffer
from engine.protocol.request import ImageInput


class Pixels:
    def __init__(self, arena: ImageBuffer) -> None:
        self.arena = arena
        self._lent: dict[int, Sequence[ImageInput]] = {}  # by request
        self._freed = asyncio.Event()
        self._turn = asyncio.Lock()  # or small images would keep a large one out for ever

    async def store(self, visuals: Sequence[ImageInput]) -> list[ImageInput]:
        """Waits for room. The caller must release what it gets."""
        async with self._turn:
            while True:
                self._freed.clear()
                copying = asyncio.get_running_loop().run_in_executor(None, self.arena.store, visuals)
                try:
                    stored = await asyncio.shield(copying)
                except asyncio.CancelledError:
                    copying.add_done_callback(lambda late: self.release(late.result() or ()))
                    raise
                if stored is not None:
                    return stored
                await self._freed.wait()

    def release(self, stored: Sequence[ImageInput]) -> None:
        self.arena.release(stored)
        self._freed.set()

    def lend(self, request: int, stored: Sequence[ImageInput]) -> None:
        self.arena.hold(stored)
        self._lent[request] = stored

    def take_back(self, requests: Iterable[int]) -> None:
        """Only on the engine's word that it is done with them: an abort may still be on its way there."""
        for request in requests:
            if stored := self._lent.pop(request, None):
                self.release(stored)

    def take_all_back(self) -> None:
        self.take_back(list(self._lent))
