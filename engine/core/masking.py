"""A step's masks, and the rows that sit steps out while theirs are late."""

from collections.abc import Sequence

from engine.constraints.interface import Constraint
from engine.constraints.masks import Forward, ask_for_masks, fill_masks, is_ready, wait_for_late
from engine.protocol.results import Results
from engine.runner.step import Step
from engine.scheduler.plan import Plan
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.state import Row


class Masking:
    def __init__(self, scheduler: Scheduler) -> None:
        self.late_rows: list[Row] = []
        self._scheduler = scheduler

    def ask(self, plan: Plan) -> None:
        """Have the masks made while the loop does other work. Every earlier step must be committed."""
        ask_for_masks(*_wanted(plan))

    def fill(self, step: Step, forward_seconds: float, results: Results) -> list[int]:
        """Returns the entries whose masks are late. A later step runs their positions again.

        Every earlier step is committed, so each constraint has seen all of its tokens.
        """
        plan, masked = step.plan, step.plan.masked
        constraints, drafts = _wanted(plan)
        forward = Forward(plan.entries, forward_seconds, step.events.forwarded.synchronize)
        errors, late = fill_masks(constraints, step.slot.masks.host, forward, drafts)
        for index, error in errors.items():
            self._scheduler.finish(masked[index][1].state, "error", results, error)
        for index in late:
            masked[index][1].sit_out()
            self.late_rows.append(masked[index][1])
        return [masked[index][0] for index in late]

    def release(self, timeout: float) -> None:
        """Let rows run again whose masks have come. Only once the steps that they sat out are committed."""
        rows = [row for row in self.late_rows if not row.zombie]
        wait_for_late((row.state.constraint for row in rows), timeout)
        for row in rows:
            row.mask_late = not is_ready(row.state.constraint)
        self.late_rows = [row for row in rows if row.mask_late]


def _wanted(plan: Plan) -> tuple[list[Constraint | None], list[Sequence[int]]]:
    """Each masked entry's constraint and drafts."""
    constraints = [None if row.zombie else row.state.constraint for _, row in plan.masked]
    return constraints, [_drafts_of(plan, entry, row) for entry, row in plan.masked] if plan.drafted else []


def _drafts_of(plan: Plan, entry: int, row: Row) -> Sequence[int]:
    """A zombie's are not known, and only their number matters."""
    return [0] * plan.drafts[entry] if row.zombie and entry < len(plan.drafts) else plan.drafts_of(entry, row)
