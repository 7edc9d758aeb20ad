"""From the logits of a speculator's smaller vocabulary to those of its target's."""

from torch import Tensor

from engine.kernels.cpu.pointers import Pointer
from engine.kernels.cpu.tape import Calls, by_line
from engine.kernels.ops.spread import ABSENT


def spread(source: Tensor, columns: Tensor, out: Tensor, live: Tensor) -> Calls:
    yield by_line(_spread, (source, source.shape[1], columns, out), out, live)


def _spread(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    source: Pointer,
    narrow: int,
    columns: Pointer,
    out: Pointer,
    wide: int,
) -> None:
    for line in range(first, last):
        own, whole = source + line * narrow, out + line * wide
        for token in range(wide):
            whole[token] = own[columns[token]] if columns[token] >= 0 else ABSENT
