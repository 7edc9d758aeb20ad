"""Drafters for tests: one that knows the replies and errs as it is told, and one that runs on any device."""

from engine.kernels.reference import ReferenceKernels
from engine.protocol import layout


class ScriptedDrafter:
    """`right()` says how many of a row's next drafts are the tokens of `replies`. The one after those is wrong."""

    def __init__(self, drafts, replies, right):
        self.drafts, self._replies, self._right = drafts, replies, right
        self.scheduler = None  # of the loop, once there is one
        self.kernels = ReferenceKernels()  # for the strict device, which runs the script as late as any kernel
        self.kernels.script = self._write_drafts

    def propose(self, kernels, rows, batch, hidden):
        kernels.script(rows, batch)

    def _write_drafts(self, rows, batch):
        for index, action in batch.entries[: int(batch.live_entries), [layout.ROW, layout.ACTION]].tolist():
            # A row is not released before its last step is committed, so it still says whose it is.
            state = next(row.state for row in [*self.scheduler.running, *self.scheduler.zombies] if row.index == index)
            cells, right = rows.cells[index], self._right()
            if action == layout.SAMPLE and state.takes_drafts:
                following = self._replies[state.id].tokens[int(cells[layout.LENGTH]) + 1 - len(state.request.prompt) :]
                for place, token in enumerate(following[: self.drafts]):
                    cells[layout.DRAFTS + place] = token ^ (place == right)


class ZeroDrafter:
    """It leaves the drafts as a row begins with them: all token 0. A bias on that token makes them often right."""

    drafts = 3

    def propose(self, kernels, rows, batch, hidden): ...
