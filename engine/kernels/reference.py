"""Every operation in plain torch: the oracle for the tuned kernels, and the way on when one of them fails.

They read sizes back from the device, so on a GPU they wait for it and cannot be captured.
"""

from collections.abc import Callable

from engine.kernels.interface import Kernels
from engine.kernels.op import Op


class ReferenceKernels(Kernels):
    name = "reference"

    def implementation(self, op: Op[...]) -> Callable[..., None]:
        return op.reference
