"""Shared memory through which crops reach the engine process, so that no pixel passes through its pipe."""

import mmap
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.protocol.request import ImageInput
from engine.protocol.spec import VisionSpec

BUFFER_BYTES = 2**30  # the system commits only the cells that have been used


def new_shared_file(size: int = BUFFER_BYTES) -> int:
    """A descriptor of a file without a name, which is gone when its last user is."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("degas-pixels")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class ImageBuffer:
    """Cells of one crop each. The replica stores and releases them, from any thread; the engine only loads.

    A stored image has the numbers of its cells in place of its crops. The engine may read them until it has
    sent the request's Finish, or has named it in `Results.aborted`.
    """

    def __init__(self, descriptor: int, spec: VisionSpec) -> None:
        memory, size = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), spec.patches * spec.patch_bytes
        self._cells = memory[: len(memory) // size * size].reshape(-1, spec.patches, spec.patch_bytes)
        self._free = list(reversed(range(len(self._cells))))
        self._holders: Counter[int] = Counter()
        self._lock = threading.Lock()

    @property
    def held(self) -> int:
        return len(self._holders)

    def store(self, images: Sequence[ImageInput]) -> list[ImageInput] | None:
        """The images as stored, held once; or None if there is no room for now."""
        with self._lock:
            if sum(len(image.crops) for image in images) > len(self._free):
                return None
            stored = [replace(image, crops=[self._free.pop() for _ in image.crops]) for image in images]
        self.hold(stored)
        for image, twin in zip(images, stored, strict=True):
            for crop, cell in zip(image.crops, twin.crops, strict=True):
                self._cells[cell] = crop
        return stored

    def hold(self, stored: Sequence[ImageInput]) -> None:
        with self._lock:
            self._holders.update(cell for image in stored for cell in image.crops)

    def release(self, stored: Sequence[ImageInput]) -> None:
        with self._lock:
            for cell in (cell for image in stored for cell in image.crops):
                self._holders[cell] -= 1
                if not self._holders[cell]:
                    del self._holders[cell]
                    self._free.append(cell)

    def load(self, stored: Sequence[ImageInput]) -> list[ImageInput]:
        """The crops are views of the cells."""
        return [replace(image, crops=[self._cells[cell] for cell in image.crops]) for image in stored]
