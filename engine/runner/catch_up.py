"""What a draft model has yet to read of each row. It runs only when drafts are wanted, and then makes up for all."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.protocol.layout import FROM_ROW, PAGE_TOKENS
from engine.scheduler.plan import Plan
from engine.scheduler.state import Row


class Run(NamedTuple):
    """A row's tokens in a drafter's first pass."""

    entry: int  # of the step
    row: Row
    start: int  # FROM_ROW if they reach the row's last token, and so give drafts
    size: int


@dataclass(slots=True)
class _Progress:
    row: Row
    known: int = 0  # leading positions that certainly have the drafter's KV
    step: int = -2  # after which it last drafted
    proposals: int = 0  # then; 0 if the KV of some may have gone to the spare page


class CatchUp:
    """The host does not know how many drafts the steps in flight keep, so a run is long enough for any number."""

    def __init__(self, pages: int) -> None:
        self._by_index: dict[int, _Progress] = {}
        # By page. A shared prefix is read once, but the target may have cached a page that no drafter has read.
        self._filled = bytearray(pages)

    def note_pages(self, plan: Plan) -> None:
        """Those that a step takes have lost what they held."""
        for row in plan.grown:
            self._filled[row.pages[-1]] = False
        for row in plan.admitted:
            for page in row.pages[row.cached_tokens // PAGE_TOKENS :]:
                self._filled[page] = False

    def runs(self, plan: Plan, rows: list[tuple[int, Row]], room: int) -> list[Run]:
        """`rows` decode in the step, each as that entry. Those that are behind get what is left of `room`."""
        runs, behind = [], []
        for entry, row in rows:
            progress = self._by_index.get(row.index)
            if not progress or progress.row is not row:
                progress = self._by_index[row.index] = _Progress(row)
            if progress.step != plan.step - 1:
                behind.append((entry, progress))
                continue
            ran = plan.drafts[entry] if plan.drafts else 0
            # It has the KV of its own drafts, but for the last one's. Otherwise it goes back to the token before them.
            size = 1 + (ran == progress.proposals) if progress.proposals and row not in plan.forced else 2 + ran
            runs.append(self._to_the_end(plan, entry, progress, size))
            room -= size
        for entry, progress in behind:
            if room <= 0:
                break
            row = progress.row
            certain = len(row.state.tokens)  # the row's LENGTH is from this to `reserved`
            while (end := (page := progress.known // PAGE_TOKENS) * PAGE_TOKENS + PAGE_TOKENS) <= certain:
                if not self._filled[row.pages[page]]:
                    break
                progress.known = end
            if (size := row.reserved + 1 - progress.known) <= room:
                runs.append(self._to_the_end(plan, entry, progress, size))
                plan.catch_up += size
                room -= size
                continue
            if size := min(room, certain - progress.known):
                runs.append(Run(entry, row, progress.known, size))
                plan.catch_up += size
                self._reach(progress, progress.known + size)
            break
        return runs

    def _to_the_end(self, plan: Plan, entry: int, progress: _Progress, size: int) -> Run:
        row = progress.row
        progress.step, progress.proposals = plan.step, 0 if _spills(row, plan.proposals) else plan.proposals
        self._reach(progress, len(row.state.tokens))
        return Run(entry, row, FROM_ROW, size)

    def _reach(self, progress: _Progress, known: int) -> None:
        for page in progress.row.pages[progress.known // PAGE_TOKENS : known // PAGE_TOKENS]:
            self._filled[page] = True
        progress.known = known


def _spills(row: Row, proposals: int) -> bool:
    return row.reserved + proposals > len(row.pages) * PAGE_TOKENS
