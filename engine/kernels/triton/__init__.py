"""The kernels of the CUDA device.

Grids depend on tensor shapes alone, so launches can be captured. A model's sizes are compiled in and a bucket's
are not, so a model needs each kernel compiled once or twice, whatever its buckets. Tensors are contiguous,
but for a product's result.

An operation's kernel is the function of its name in any module here. It takes the reference's arguments, and after
them the `gpu` if it needs that.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import signature

from torch import Tensor

from engine.kernels.interface import Kernels, Matrix, find_kernels
from engine.kernels.op import Op
from engine.kernels.quantized import Weight
from engine.kernels.triton.gpu import Gpu
from engine.kernels.triton.tiles import tiled

# Triton 3.10 stops fusing multiplies with adds unless it is asked to, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

KERNELS = find_kernels(__name__)


class TritonKernels(Kernels):
    name = "triton"

    def __init__(
        self, processors: int, capability: tuple[int, int], stream: AbstractContextManager[object] | None = None
    ) -> None:
        """`stream` is the one that weights are placed and used on."""
        self._gpu = gpu = Gpu(processors, capability)
        self._stream = stream or nullcontext()
        self._kernels = {
            name: partial(kernel, gpu=gpu) if "gpu" in signature(kernel).parameters else kernel
            for name, kernel in KERNELS.items()
        }

    def implementation(self, op: Op[...]) -> Callable[..., None]:
        return self._kernels[op.name]

    def pack(self, weight: Weight) -> Matrix:
        if isinstance(weight, Tensor):
            return weight.T
        with self._stream:
            return tiled(weight, self._gpu)
