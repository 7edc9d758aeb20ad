"""A checkpoint's safetensors files, checked against its config before any tensor is loaded."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from engine.checkpoint.inventory import Inventory
from engine.checkpoint.parameters import published_shapes
from engine.checkpoint.speculator import OFFSETS, matched_speculator, speculator_shapes
from engine.checkpoint.tensors import Stored, matched, opened, stored_in
from engine.errors import DegasError
from engine.protocol.spec import ModelSpec
from engine.protocol.speculator import SpeculatorSpec


class Shards:
    """The `Weights` of a folder. `spec` is the config's, untied if the checkpoint has a head of its own."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._stored = stored = matched(stored_in(folder), spec, folder)
        if spec.tied and (head := f"{spec.names.head}.weight") in stored:
            spec = replace(spec, tied=_mapped(stored[head]).equal(_mapped(stored[spec.names.embedding])))
        self.spec, self.inventory = spec, Inventory.of(published_shapes(spec))

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return _copied(self._stored[name], shape)


class SpeculatorShards:
    """The `Weights` of a speculator's folder. `spec` is the config's, with what the checkpoint has of its own."""

    def __init__(self, folder: Path, spec: SpeculatorSpec) -> None:
        self.spec, self._stored = matched_speculator(stored_in(folder), spec, folder)
        self.inventory = Inventory.of(speculator_shapes(self.spec))
        if offsets := self._stored.get(OFFSETS):
            ids = _mapped(offsets) + torch.arange(spec.body.draft_vocab)
            if ids.min() < 0 or ids.max() >= spec.body.vocab or len(ids.unique()) < len(ids):
                raise DegasError(
                    f"{offsets.path}: {OFFSETS} must hold offsets that take the draft vocabulary to distinct tokens "
                    f"from 0 to {spec.body.vocab - 1:,}"
                )

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return _copied(self._stored[name], shape)


def _copied(stored: Stored, shape: tuple[int, ...]) -> Tensor:
    """A copy is aligned, and stays as it is when someone overwrites the file."""
    return _mapped(stored).view(shape).clone()


def _mapped(stored: Stored) -> Tensor:
    # Each tensor gets its own mapping, so the pages of those already loaded are not kept resident.
    with opened(stored.path, "pt") as file:
        return file.get_tensor(stored.name)
