"""One step, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from engine.protocol.request import ImageInput
from engine.scheduler.state import Row


class Chunk(NamedTuple):
    row: Row
    start: int
    size: int
    action: int  # layout.SAMPLE, layout.NOTHING, or the next prompt token, to be scored


@dataclass(slots=True)
class Plan:
    """The step's entries are `decodes`, then `chunks`."""

    step: int
    at: float  # when it was made
    decodes: list[Row] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    tokens: int = 0
    writes: int = 0  # at most, for the rows that it admits
    admitted: list[Row] = field(default_factory=list)  # their settings and page tables go up with this step
    grown: list[Row] = field(default_factory=list)  # their last page is new
    masked: list[tuple[int, Row]] = field(default_factory=list)  # (entry, row), in the order of the masks
    reports_logprobs: bool = False
    locates: bool = False  # a row can use the region heads
    encoded: list[tuple[ImageInput, int]] = field(default_factory=list)  # before the forward, each into a slot
    features: list[tuple[int, int, int]] = field(default_factory=list)  # (offset, tokens, first line of features)

    @property
    def entries(self) -> int:
        return len(self.decodes) + len(self.chunks)
