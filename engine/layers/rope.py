"""Rotary positions, for kernels that pair the values half a head apart.

Where only the start of a head rotates, its pairs lie closer than that. So queries and keys are put in another order
at load, which changes no score, and the pairs that do not rotate get an angle of zero.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from engine.protocol.spec import AttentionSpec, Llama3Scaling


def rope_table(spec: AttentionSpec, positions: int) -> Tensor:
    """float32 [positions, head_dim]: cosines, then sines."""
    rope = spec.rope
    speeds = 1.0 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if isinstance(rope.scaling, Llama3Scaling):
        speeds = _stretched(speeds, rope.scaling)
    elif rope.scaling:
        speeds /= torch.tensor(rope.scaling)
    angles, still = torch.outer(torch.arange(positions).float(), speeds), (0, (spec.head_dim - rope.dim) // 2)
    return torch.cat([functional.pad(angles.cos(), still, value=1), functional.pad(angles.sin(), still)], dim=1)


def qkv_order(spec: AttentionSpec) -> Tensor | None:
    """The published output that each of the projection's takes; None if they stay as they are."""
    if (dim := spec.rope.dim) == spec.head_dim:
        return None
    order = torch.arange((spec.heads + 2 * spec.kv_heads) * spec.head_dim).view(-1, spec.head_dim)
    turned = order[: spec.heads + spec.kv_heads]
    (first, second), (third, fourth) = turned[:, :dim].chunk(2, dim=1), turned[:, dim:].chunk(2, dim=1)
    turned.copy_(torch.cat([first, third, second, fourth], dim=1))
    return order.flatten()


def _stretched(speeds: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Slow down the pairs that turned few times in the original context; blend those in between."""
    turns = speeds * scaling.original_context / (2 * math.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(speeds / scaling.factor, speeds, kept.clamp(0, 1))
