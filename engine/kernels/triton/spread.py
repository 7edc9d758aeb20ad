"""From the logits of a speculator's smaller vocabulary to those of its target's."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.ops.spread import ABSENT
from engine.kernels.triton.elementwise import BLOCK


def spread(source: Tensor, columns: Tensor, out: Tensor, live: Tensor) -> None:
    lines, wide = out.shape
    _spread[(lines, triton.cdiv(wide, BLOCK.value))](source, columns, out, live, source.shape[1], wide, ABSENT)


@triton.jit
def _spread(
    source: tl.tensor, columns: tl.tensor, out: tl.tensor, live: tl.tensor,
    NARROW: tl.constexpr, WIDE: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(live):
        return
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(columns + tokens, tokens < WIDE, -1)
    tl.store(out + line * WIDE + tokens, tl.load(source + line * NARROW + own, own >= 0, OTHER), tokens < WIDE)
