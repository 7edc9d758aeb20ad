"""Matrix products, which cuBLAS does. A packed weight is [inputs, outputs]."""

import torch
from torch import Tensor

from engine.kernels.interface import Matrix
from engine.kernels.triton.elementwise import gather


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, live: Tensor, gelu: bool = False) -> None:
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


def embed(weight: Matrix, ids: Tensor, out: Tensor, live: Tensor) -> None:
    gather(weight.T, ids, out, live)
