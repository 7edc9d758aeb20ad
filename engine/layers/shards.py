"""A checkpoint's safetensors files, checked against its config before any tensor is loaded."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from engine.checkpoint.tensors import matched, opened, stored_in
from engine.protocol.spec import ModelSpec


class Shards:
    """The `Weights` of a folder. `spec` is the config's, untied if the checkpoint has a head of its own."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._stored = matched(stored_in(folder), spec, folder)
        if spec.tied and (head := f"{spec.names.head}.weight") in self._stored:
            spec = replace(spec, tied=self._mapped(head).equal(self._mapped(spec.names.embedding)))
        self.spec = spec

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        # A copy is aligned, and stays as it is when someone overwrites the file.
        return self._mapped(name).view(shape).clone()

    def _mapped(self, name: str) -> Tensor:
        # Each tensor gets its own mapping, so the pages of those already loaded are not kept resident.
        with opened(self._stored[name].path, "pt") as file:
            return file.get_tensor(self._stored[name].name)
