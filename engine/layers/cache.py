"""The pages of a KV cache."""

import torch
from torch import Tensor

from engine.devices.interface import Device
from engine.protocol.layout import PAGE_TOKENS
from engine.protocol.spec import ModelSpec


def page_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    """The groups share one page table, so a page has a part in each."""
    return sum(group.page_values for group in spec.kv_groups) * dtype.itemsize


def new_cache(spec: ModelSpec, pages: int, device: Device, dtype: torch.dtype) -> list[Tensor]:
    """For each layer, [2, pages, kv_heads, PAGE_TOKENS, head_dim]."""
    groups = {layer: group for group in spec.kv_groups for layer in group.layers}
    shapes = [(2, pages, group.kv_heads, PAGE_TOKENS, group.head_dim) for _, group in sorted(groups.items())]
    return [device.buffer(shape, dtype) for shape in shapes]
