"""A bound on the processor time that one caller's schema may take."""

from time import thread_time


class OutOfTime(Exception):
    pass


class Budget:
    """Counts the time of the thread that made it, so a busy machine does not use it up."""

    def __init__(self, seconds: float) -> None:
        self._end = thread_time() + seconds

    def check(self) -> float:
        """The seconds that are left. Raises OutOfTime if there are none."""
        if (left := self._end - thread_time()) <= 0:
            raise OutOfTime
        return left
