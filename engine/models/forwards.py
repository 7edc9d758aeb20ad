"""The forward passes, by the name that a Spec gives, and the tensors that each reads."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from engine.devices.interface import Device
from engine.kernels.reference import ReferenceKernels
from engine.models.decoder import Decoder
from engine.models.loader import Loader
from engine.models.model import Model, Sizes
from engine.models.phi import Phi
from engine.models.spec import Spec
from engine.models.weights import no_weights

FORWARDS: dict[str, type[Model]] = {"decoder": Decoder, "phi": Phi}


class _Nowhere:
    """As much of a device as building a model takes. It holds no values."""

    kernels = ReferenceKernels()

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device="meta")

    def place(self, tensor: Tensor) -> Tensor:
        return tensor


def tensor_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """Every tensor that the model reads, by its published name. Found by building the model without values."""
    shapes = {}

    def record(name: str, shape: tuple[int, ...]) -> Tensor:
        shapes[name] = shape
        return no_weights(name, shape)

    loader = Loader(record, cast(Device, _Nowhere()), torch.float32)
    FORWARDS[spec.forward](spec, loader, Sizes(context=1, tokens=1, entries=1, crops=1, feature_slots=1))
    return shapes
