"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from engine.protocol.spec import Llama3Scaling, ModelSpec


def rope_table(spec: ModelSpec, positions: int) -> Tensor:
    """float32 [positions, head_dim]: cosines, then sines."""
    speeds = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    if spec.rope_scaling:
        speeds = _stretched(speeds, spec.rope_scaling)
    angles = torch.outer(torch.arange(positions).float(), speeds)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _stretched(speeds: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Slow down the pairs that turned few times in the original context; blend those in between."""
    turns = speeds * scaling.original_context / (2 * math.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(speeds / scaling.factor, speeds, kept.clamp(0, 1))
