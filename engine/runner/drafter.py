"""What the runner needs of a source of drafts."""

from typing import Protocol

from torch import Tensor

from engine.kernels.interface import Batch, Kernels, RowTable


class Drafter(Protocol):
    """A draft is kept only if it equals the sample at its position, so a poor drafter costs time and nothing else."""

    drafts: int  # the most for one row, up to MAX_DRAFTS

    def propose(self, kernels: Kernels, rows: RowTable, batch: Batch, hidden: Tensor) -> None:
        """Write the DRAFTS of the batch's rows, which `advance` has just moved on. hidden is [logits, hidden_size].

        It is part of the sampler's graph, so it may only call kernels.
        """
