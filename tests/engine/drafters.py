"""A drafter for tests, which knows the replies and errs as it is told."""

from engine.kernels.reference import ReferenceKernels
from engine.protocol import layout


class ScriptedDrafter:
    """`right()` says how many of a row's next drafts are the tokens of `replies`. The one after those is wrong."""

    free, needs_history = True, False

    def __init__(self, drafts, replies, right):
        self.drafts, self._replies, self._right = drafts, replies, right
        self.scheduler = None  # of the loop, once there is one
        self.kernels = ReferenceKernels()  # for the strict device, which runs the script as late as any kernel
        self.kernels.script = self._write_drafts

    def propose(self, kernels, rows, batch, out):
        kernels.script(rows, batch, out)

    def _write_drafts(self, rows, batch, out):
        for entry, index in enumerate(batch.entries[: int(batch.live_entries), layout.ROW].tolist()):
            if not out.counts[entry]:
                continue
            # A row is not released before its last step is committed, so it still says whose it is.
            state = next(row.state for row in [*self.scheduler.running, *self.scheduler.zombies] if row.index == index)
            cells, right = rows.cells[index], self._right()
            following = self._replies[state.id].tokens[int(cells[layout.LENGTH]) + 1 - len(state.request.prompt) :]
            for place, token in enumerate((following + [0] * self.drafts)[: self.drafts]):
                out.drafts[entry, place] = cells[layout.DRAFTS + place] = token ^ (place == right)
