"""The one model that is compared, in its several precisions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
from gguf import LlamaFileType

from benchmarks.peers.rounds import SIXTEEN_BITS
from benchmarks.variants import MODEL
from engine.checkpoint.gguf.header import on_disk, read_header
from engine.models.families import locate_model, read_spec


class Group(NamedTuple):
    model: str  # what Degas runs
    ggufs: Sequence[Path]  # of which llama.cpp gets the fastest


class Weights:
    def __init__(self, model: str | None, ggufs: Sequence[Path]) -> None:
        self.ggufs, self._model = ggufs, model or MODEL
        metadata = {gguf: read_header(on_disk(gguf)).metadata for gguf in ggufs}
        self._sizes = {gguf: _sizes(each) for gguf, each in metadata.items()}
        if len(set(self._sizes.values())) > 1:
            raise click.ClickException("the GGUF files are of several models; compare one at a time")
        kinds = {gguf: _kind(gguf, each) for gguf, each in metadata.items()}
        self.sixteen_bits = [gguf for gguf, kind in kinds.items() if kind in ("F16", "BF16")]
        self.groups: dict[str, Group] = {}
        if model or not ggufs:
            self.groups[SIXTEEN_BITS] = Group(self._model, self.sixteen_bits)
            self.folder()
        elif self.sixteen_bits:
            self.groups[SIXTEEN_BITS] = Group(str(self.sixteen_bits[0]), self.sixteen_bits)
        for gguf, kind in kinds.items():
            if gguf not in self.sixteen_bits:
                self.groups[str(gguf) if kind in self.groups else kind] = Group(str(gguf), [gguf])

    def folder(self) -> Path:
        """The model in 16 bits, for those that take no GGUF file."""
        spec = read_spec(folder := locate_model(self._model, weights=True))
        for gguf, sizes in self._sizes.items():
            if sizes != (len(spec.layers), spec.hidden_size):
                raise click.ClickException(f"{gguf} is not {self._model}; give its --model, or --only engines")
        return folder


def _kind(gguf: Path, metadata: dict[str, Any]) -> str:
    names = {each.value: each.name.partition("_")[2] for each in LlamaFileType}
    return names.get(metadata.get("general.file_type", -1), gguf.name)


def _sizes(metadata: dict[str, Any]) -> tuple[Any, ...]:
    architecture = metadata.get("general.architecture")
    return tuple(metadata.get(f"{architecture}.{key}") for key in ("block_count", "embedding_length"))
