"""The kernels of the CUDA device.

Grids depend on tensor shapes alone, so launches can be captured. A model's sizes are compiled in and a bucket's
are not, so a model needs each kernel compiled once or twice, whatever its buckets. Tensors are contiguous.
"""

import os

import torch
from torch import Tensor

from engine.kernels.interface import Batch, RowTable
from engine.kernels.triton import advance, attention, crops, elementwise, inputs, norms, regions, rotary, sampler
from engine.kernels.triton.card import Card

# Triton 3.10 stops fusing multiplies with adds unless it is asked to, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


class TritonKernels:
    name = "triton"

    prepare = staticmethod(inputs.prepare)
    gather = staticmethod(elementwise.gather)
    rms_norm = staticmethod(norms.rms_norm)
    silu_mul = staticmethod(elementwise.silu_mul)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    sample = staticmethod(sampler.sample)
    advance = staticmethod(advance.advance)

    normalise = staticmethod(elementwise.normalise)
    layer_norm = staticmethod(norms.layer_norm)
    average = staticmethod(elementwise.average)
    scatter = staticmethod(elementwise.scatter)
    fourier = staticmethod(regions.fourier)
    locate = staticmethod(regions.locate)

    def __init__(self, processors: int, capability: tuple[int, int]) -> None:
        self._card = Card(processors, capability)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def pack(self, weight: Tensor) -> Tensor:
        return weight.T

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, live: Tensor, gelu: bool = False
    ) -> None:
        # The fused GELU has the tanh form only on a card, and float32 is also tested on the host.
        if gelu and bias is not None and x.dtype != torch.float32:
            torch._addmm_activation(bias, x, weight, use_gelu=True, out=out)
            return
        if bias is None:
            torch.mm(x, weight, out=out)
        else:
            torch.addmm(bias, x, weight, out=out)
        if gelu:
            torch.ops.aten.gelu_(out, approximate="tanh")

    def attend(self, qkv: Tensor, cache: Tensor, rows: RowTable, batch: Batch, out: Tensor) -> None:
        attention.attend(qkv, cache, rows, batch, out, self._card)

    def attend_crops(self, qkv: Tensor, heads: int, patches: int, out: Tensor, live: Tensor) -> None:
        crops.attend_crops(qkv, heads, patches, out, live, self._card)
