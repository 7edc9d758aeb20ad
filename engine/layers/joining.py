"""Projections of the same input, joined into as few matrices as their layouts allow."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from engine.kernels.quantized import Quantized, Weight


def joined(parts: Sequence[Tensor], dtype: torch.dtype, dim: int = 0, order: Tensor | None = None) -> Tensor:
    """As torch.cat, which would import torch's compiler for tensors without values; then in `order` along `dim`."""
    if len(parts) == 1:
        whole = parts[0].to(dtype)
    else:
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        whole = torch.empty(shape, dtype=dtype, device=parts[0].device)
        for target, source in zip(whole.split(sizes, dim), parts, strict=True):
            target.copy_(source)
    return whole if order is None else whole.index_select(dim, order.to(whole.device))


def joined_runs(parts: Sequence[Weight], dtype: torch.dtype, order: Tensor | None) -> Iterator[tuple[Weight, slice]]:
    """Each run of parts of one layout, and its outputs. `order` rearranges those, each within its own part."""
    first = 0
    for _, alike in groupby(parts, lambda part: part.layout if isinstance(part, Quantized) else None):
        run = list(alike)
        outputs = slice(first, first + sum(map(len, run)))
        within = None if order is None else order[outputs] - first
        if quantized := [part for part in run if isinstance(part, Quantized)]:
            tensors = zip(*(part.by_line for part in quantized), strict=True)
            yield quantized[0].with_lines([joined(each, each[0].dtype, order=within) for each in tensors]), outputs
        else:
            yield joined([part for part in run if isinstance(part, Tensor)], dtype, order=within), outputs
        first = outputs.stop
