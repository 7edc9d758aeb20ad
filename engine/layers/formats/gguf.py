"""The tensors of a GGUF model. They are read and not mapped, so no page of the file stays with the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from engine.checkpoint.gguf.header import damaged
from engine.checkpoint.gguf.manifest import Located, Manifest, Part
from engine.errors import DegasError
from engine.kernels.quantized import Quantized, Weight, by_slab
from engine.layers.formats.gguf_blocks import READERS
from engine.protocol.spec import ModelSpec

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufWeights:
    """The `Weights` of a folder that was derived from a GGUF file."""

    kv_scales = ()

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        manifest = Manifest.read(folder)
        self.spec, self.inventory, self._tensors = spec, manifest.inventory(spec), manifest.matched(spec)
        self._versions: dict[Part, tuple[int, ...]] = {}
        for part in manifest.parts:
            with self._opened(part):
                part.check_unchanged()

    def __call__(self, name: str, shape: tuple[int, ...]) -> Weight:
        tensor = self._tensors[name]
        with self._opened(tensor.part) as file:
            if dtype := _FLOATS.get(tensor.entry.kind.name):
                return _lines(file, tensor, slice(0, shape[0])).view(dtype).view(shape)
            return by_slab(shape[0], shape[1], partial(_quantized, file, tensor), tensor.interleaved or 1)

    @contextmanager
    def _opened(self, part: Part) -> Iterator[BinaryIO]:
        """Raises DegasError unless, after the reading, the file is still as it was after the first."""
        try:
            with open(part.path, "rb") as file:
                yield file
                status = os.fstat(file.fileno())
        except OSError as error:
            raise DegasError(f"cannot read {part.path}: {error.strerror}") from None
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if self._versions.setdefault(part, version) != version:
            raise part.changed()


def _lines(file: BinaryIO, tensor: Located, lines: slice) -> Tensor:
    """uint8 [lines, bytes], in transformers' order."""
    line_bytes = tensor.entry.nbytes // tensor.entry.shape[0]
    data = torch.empty((lines.stop - lines.start, line_bytes), dtype=torch.uint8)
    file.seek(tensor.entry.offset + lines.start * line_bytes)
    if file.readinto(data.numpy()) < data.nbytes:  # type: ignore[attr-defined]
        raise tensor.part.changed()
    if head := tensor.interleaved:
        return data.view(-1, head // 2, 2, line_bytes).transpose(1, 2).reshape(data.shape)
    return data


def _quantized(file: BinaryIO, tensor: Located, lines: slice) -> Quantized:
    data, kind = _lines(file, tensor, lines).numpy(), tensor.entry.kind
    matrix = READERS[kind.name](data.reshape(len(data), -1, kind.block_bytes))
    for factors in filter(None, (matrix.scales, matrix.offsets)):
        if not factors.values.abs().max().isfinite():
            raise damaged(tensor.part.path, f"{tensor.name} has a scale that is not a finite number")
    return matrix
