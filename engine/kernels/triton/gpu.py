"""What the kernels need to know of the card, and the little memory that they keep on it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

_COUNTERS = 2**14


@dataclass(frozen=True)
class Gpu:
    processors: int  # multiprocessors, which decide how finely work is split
    capability: tuple[int, int]
    _arrivals: dict[torch.device, Tensor] = field(default_factory=dict)

    def arrivals(self, like: Tensor, count: int) -> Tensor:
        """Counters for `overlap.is_last`, which are 0 between kernels. The first use is never within a capture."""
        assert count <= _COUNTERS
        if like.device not in self._arrivals:
            self._arrivals[like.device] = like.new_zeros(_COUNTERS, dtype=torch.int32)
        return self._arrivals[like.device]
