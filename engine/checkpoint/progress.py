"""A download's progress, as lines that can cross a pipe or go to a log."""

import io
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 1.0


def reporter(name: str, progress: Callable[[str], None]) -> type[tqdm]:
    """A progress bar that draws nothing, for the hub's client."""

    class Reporter(tqdm):
        monitor_interval = 0  # no thread

        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO(), disable=True)
            self._due = 0.0

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.n >= 1e6 and (time.monotonic() >= self._due or self.n == self.total):
                self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
                whole = f" of {self.total / 1e6:,.0f}" if self.total else ""
                progress(f"downloading {name}: {self.n / 1e6:,.0f}{whole} MB")

        # With these two, a Xet download makes no second bar for the same bytes.
        def update_transfer(self, n: float | None = 1) -> None: ...
        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None: ...

    return Reporter
