"""One reply of the Python API, piece by piece."""

from collections.abc import Iterator
from typing import Self

from engine.errors import INVALID_REPLY, RequestError
from engine.llm.driver import Driver
from engine.llm.reply import PendingReply, Reply


class ReplyStream(Iterator[str]):
    """The pieces of one reply's text. Closing or dropping it before its end aborts the request."""

    def __init__(self, driver: Driver, pending: PendingReply, owner: object) -> None:
        self._driver, self._pending = driver, pending
        self._owner = owner  # the engine closes when this is dropped
        self._read = 0
        self._closed = False
        driver.add([pending])

    @property
    def reply(self) -> Reply | None:
        """The whole reply, once it has ended."""
        return self._pending.reply if self._pending.ended else None

    def __next__(self) -> str:
        deltas = self._pending.deltas
        while not self._closed:
            reply = self.reply  # read first: another thread's step may add the last deltas, and then the reply
            if self._read < len(deltas):
                self._read += 1
                if text := deltas[self._read - 1].text:
                    return text
            elif reply:
                self._closed = True
                if reply.error:
                    raise RequestError(reply.error, code=None if self._pending.error else INVALID_REPLY)
            else:
                self._driver.step()
        raise StopIteration

    def close(self) -> None:
        self._closed = True
        self._driver.abort([self._pending])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._driver.abandoned.append(self._pending)
