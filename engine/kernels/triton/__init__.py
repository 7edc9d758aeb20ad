"""The kernels of the CUDA device.

Grids depend on tensor shapes alone, so launches can be captured. A model's sizes are compiled in and a bucket's
are not, so a model needs each kernel compiled once or twice, whatever its buckets. Tensors are contiguous.

An operation's kernel is the function of its name in any module here. It takes the reference's arguments, and after
them the `gpu` if it needs that.
"""

import os
from collections.abc import Callable
from functools import partial
from inspect import signature

from torch import Tensor

from engine.kernels.interface import Kernels, Matrix, find_kernels
from engine.kernels.op import Op
from engine.kernels.quantized import Weight
from engine.kernels.triton.gpu import Gpu

# Triton 3.10 stops fusing multiplies with adds unless it is asked to, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

KERNELS = find_kernels(__name__)


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, processors: int, capability: tuple[int, int]) -> None:
        gpu = Gpu(processors, capability)
        self._kernels = {
            name: partial(kernel, gpu=gpu) if "gpu" in signature(kernel).parameters else kernel
            for name, kernel in KERNELS.items()
        }

    def implementation(self, op: Op[...]) -> Callable[..., None]:
        return self._kernels[op.name]

    def pack(self, weight: Weight) -> Matrix:
        assert isinstance(weight, Tensor)
        return weight.T
