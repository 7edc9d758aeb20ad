"""The sizes of a step."""

from dataclasses import dataclass
from functools import cached_property

from engine.protocol import layout
from engine.protocol.layout import pages_for


@dataclass(frozen=True)
class Limits:
    rows: int  # also the most entries in a step
    step_tokens: int
    context: int
    drafts: int = 0  # for one row in one step

    @cached_property
    def logits(self) -> int:
        """The most lines of them in a step."""
        return max(self.rows, min(self.rows * (1 + self.drafts), self.step_tokens))

    @cached_property
    def admission_writes(self) -> int:
        """Room in a step's inputs for setting up new rows: the longest request, or dozens of usual ones."""
        return most_writes(self.context) + 32 * most_writes(1024)


def most_writes(tokens: int) -> int:
    """A bound on the row-table writes that admit a request: settings, pages and penalty counts."""
    return layout.PAGES + pages_for(tokens) + tokens
