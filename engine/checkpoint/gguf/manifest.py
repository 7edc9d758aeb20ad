"""What a derived folder has in place of weights: the GGUF files that it was made from, and their tensors."""

import hashlib
import json
import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from engine.checkpoint.folder import read_json
from engine.checkpoint.gguf.architectures import ARCHITECTURES
from engine.checkpoint.gguf.header import Entry, Header, on_disk
from engine.checkpoint.inventory import Extent, Inventory
from engine.checkpoint.parameters import published_shapes
from engine.errors import DegasError
from engine.protocol.spec import ModelSpec

MANIFEST = "gguf-tensors.json"


class Part(NamedTuple):
    """One file."""

    path: str
    shown: str
    size: int
    header_size: int
    header_digest: str

    def check_unchanged(self) -> None:
        file = on_disk(Path(self.path))
        if file.size != self.size or hashlib.sha256(file.read(0, self.header_size)).hexdigest() != self.header_digest:
            raise self.changed()

    def changed(self) -> DegasError:
        return DegasError(f"{self.path} has changed since it was checked; start again, with that file as the model")


class Located(NamedTuple):
    name: str  # in the file
    part: Part
    entry: Entry
    interleaved: int  # the size of a head whose two halves take turns, line by line; else 0


class Manifest(NamedTuple):
    architecture: str
    parts: list[Part]
    tensors: dict[str, tuple[int, Entry]]  # by the name in the file, each with the index of its part

    @classmethod
    def of(cls, architecture: str, headers: list[Header], without: str | None) -> Self:
        parts = [Part(str(each.file.path), each.file.shown, each.file.size, each.size, each.digest) for each in headers]
        tensors = {name: (index, entry) for index, each in enumerate(headers) for name, entry in each.tensors.items()}
        return cls(architecture, parts, {name: place for name, place in tensors.items() if name != without})

    @classmethod
    def read(cls, folder: Path) -> Self:
        match read_json(folder / MANIFEST):
            case {"architecture": str(name), "parts": list(parts), "tensors": dict(found)} if name in ARCHITECTURES:
                tensors = {
                    key: (part, Entry(at, tuple(shape), kind)) for key, (part, (at, shape, kind)) in found.items()
                }
                return cls(name, [Part(*part) for part in parts], tensors)
        raise DegasError(f"{folder / MANIFEST} is not as Degas writes it; give the GGUF file itself as the model")

    def text(self) -> str:
        return json.dumps(self._asdict())

    def matched(self, spec: ModelSpec) -> dict[str, Located]:
        """By published name. Raises DegasError unless the tensors are just what `spec` calls for."""
        architecture, shown = ARCHITECTURES[self.architecture], self.parts[0].shown
        shapes, located = published_shapes(replace(spec, names=architecture.names)), {}
        for published, (name, shape) in zip(published_shapes(spec), shapes.items(), strict=True):
            if name not in self.tensors:
                raise DegasError(f"{shown} lacks {name}, which its metadata calls for")
            index, entry = self.tensors[name]
            if entry.shape != shape:
                raise DegasError(
                    f"{shown}: {name} has shape {list(entry.shape)} but its metadata calls for {list(shape)}"
                )
            interleaved = name.split(".")[-2] in architecture.interleaved
            head = spec.layers[int(name.split(".")[1])].attention.head_dim if interleaved else 0
            located[published] = Located(name, self.parts[index], entry, head)
        if unused := next((name for name in self.tensors if name not in shapes), None):
            raise DegasError(f"{shown} holds {unused}, which Degas's {self.architecture} model has no use for")
        return located

    def inventory(self, spec: ModelSpec) -> Inventory:
        entries = {name: tensor.entry for name, tensor in self.matched(spec).items()}
        packed = {name: entry for name, entry in entries.items() if entry.kind.block > 1}
        extents = {
            name: Extent(math.prod(each.shape), each.nbytes * (name in packed)) for name, each in entries.items()
        }
        sizes: Counter[str] = Counter()
        for entry in packed.values():
            sizes[entry.kind.name] += entry.nbytes
        kinds = ", ".join(kind for kind, _ in sizes.most_common())
        return Inventory(extents, "gguf", kinds and f"GGUF {kinds}")


def is_derived(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST)
