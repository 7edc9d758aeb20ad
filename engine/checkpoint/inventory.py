"""How large a model's tensors are, and how they are quantized: what is known before any of them is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self


class Extent(NamedTuple):
    values: int
    packed: int = 0  # its bytes, if it is quantized

    def nbytes(self, bits: int) -> int:
        """Where a value that is not quantized takes `bits`."""
        return self.packed or self.values * bits // 8


@dataclass(frozen=True)
class Inventory:
    extents: Mapping[str, Extent] = field(default_factory=dict)  # by published name, in the order of loading
    method: str = ""  # the checkpoint's, as `quantization` names it
    scheme: str = ""  # for people; empty if no weight is quantized
    precisions: frozenset[str] = frozenset()  # of the quantized weights, such as int4

    @classmethod
    def of(cls, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        """Of weights that are not quantized."""
        return cls({name: Extent(math.prod(shape)) for name, shape in shapes.items()})

    @property
    def file_bytes(self) -> int:
        """At least."""
        return sum(each.nbytes(16) for each in self.extents.values())
