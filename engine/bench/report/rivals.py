"""How torch's own operations do the work of the kernels that have no single counterpart."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {  # by device
    "cpu": {"flash": SDPBackend.FLASH_ATTENTION},
    "cuda": {
        "flash": SDPBackend.FLASH_ATTENTION,
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    },
}


def attend(queries: Tensor, keys: Tensor, values: Tensor, causal: bool, backend: SDPBackend) -> Tensor:
    """Each is [rows, heads, tokens, head_dim]."""
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=causal, enable_gqa=queries.shape[1] != keys.shape[1]
        )


def rms_norm(x: Tensor, update: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x.add_(update), weight.shape, weight, 1e-5)


def layer_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x.add_(update), weight.shape, weight, bias, 1e-5)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return functional.silu(gate).mul_(up)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weight is [inputs, outputs], the layout that `linear` does not have."""
    return torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight)


def rotate_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, places: Tensor) -> Tensor:
    """qkv is [tokens, all heads, head_dim], and cache [2, places, kv_heads, head_dim]. The sines carry their signs."""
    kv_heads, turned = cache.shape[2], qkv[:, : -cache.shape[2]]
    rotated = torch.addcmul(turned * cos, turned.roll(qkv.shape[2] // 2, 2), sin)
    cache[0].index_copy_(0, places, rotated[:, -kv_heads:])
    cache[1].index_copy_(0, places, qkv[:, -kv_heads:])
    return rotated


def draw(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    ranked, tokens = (logits.float() / temperature).softmax(1).sort(dim=1, descending=True)
    kept = ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p, 0)
    return tokens.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, keepdim=True))


def normalise(pixels: Tensor, out: Tensor) -> Tensor:
    return out.copy_(pixels).div_(127.5).sub_(1)
