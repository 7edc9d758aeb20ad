"""What the runner needs of a source of drafts, and the one that needs no model."""

from dataclasses import dataclass
from typing import Protocol

from engine.kernels.interface import Batch, Kernels, RowTable, Samples


class Drafter(Protocol):
    """A draft is kept only if it equals the sample at its position, so a poor drafter costs time and nothing else."""

    drafts: int  # the most for one row, up to MAX_DRAFTS
    free: bool  # it costs next to nothing, so it proposes all of them in every step
    needs_history: bool

    def propose(self, kernels: Kernels, rows: RowTable, batch: Batch, out: Samples) -> None:
        """Write valid ids as `out.drafts`, and as the DRAFTS of the rows that `advance` has just moved on.

        It is part of the sampler's graph, so it may only call kernels.
        """


@dataclass
class NgramDrafter:
    drafts: int
    shortest: int
    longest: int
    free = needs_history = True

    def propose(self, kernels: Kernels, rows: RowTable, batch: Batch, out: Samples) -> None:
        kernels.match_ngram(out, rows, batch, self.shortest, self.longest)
