"""A step's masks, and the rows that sit steps out while theirs are late."""

from engine.constraints.masks import Forward, catch_up, fill_masks, is_ready
from engine.protocol.results import Results
from engine.runner.step import Step
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.state import Row


class Masking:
    def __init__(self, scheduler: Scheduler) -> None:
        self.late_rows: list[Row] = []
        self._scheduler = scheduler

    def fill(self, step: Step, forward_seconds: float, results: Results) -> list[int]:
        """Returns the entries whose masks are late. A later step runs their positions again.

        Every earlier step is committed, so each constraint has seen all of its tokens.
        """
        masked = step.plan.masked
        constraints = [None if row.zombie else row.state.constraint for _, row in masked]
        forward = Forward(step.plan.entries, forward_seconds, step.events.forwarded.synchronize)
        errors, late = fill_masks(constraints, step.slot.masks.host, forward)
        for line, error in errors.items():
            self._scheduler.finish(masked[line][1].state, "error", results, error)
        for line in late:
            masked[line][1].sit_out()
            self.late_rows.append(masked[line][1])
        return [masked[line][0] for line in late]

    def release(self, timeout: float) -> None:
        """Let rows run again whose masks have come. Only once the steps that they sat out are committed."""
        rows = [row for row in self.late_rows if not row.zombie]
        catch_up((row.state.constraint for row in rows), timeout)
        for row in rows:
            row.mask_late = not is_ready(row.state.constraint)
        self.late_rows = [row for row in rows if row.mask_late]
