"""From pictures to the engine's visuals, remembering the latest so that a second question skips the pixels."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from engine.images.picture import Picture
from engine.models.crops import Cropper
from engine.protocol.request import ImageInput
from engine.protocol.spec import VisionSpec

CACHE_BYTES = 128 * 2**20


class View(NamedTuple):
    picture: Picture
    low_detail: bool = False


class ImageCache:
    """Thread-safe."""

    def __init__(self, folder: Path, spec: VisionSpec, cache_bytes: int = CACHE_BYTES) -> None:
        self._spec, self._cropper = spec, Cropper(folder, spec)
        self._cache: OrderedDict[tuple[bytes, bool, str], list[ImageInput]] = OrderedDict()
        self._room = cache_bytes
        self._lock = threading.Lock()

    def grid(self, view: View) -> tuple[int, int]:
        """Rows and columns of tiles, from the header alone."""
        return self._cropper.grid(*view.picture.size, view.low_detail)

    def visuals(self, views: Sequence[View], positions: Sequence[int], cache_salt: str = "") -> list[ImageInput]:
        """`positions` has one for each visual, of which a view may have several."""
        unplaced = [visual for view in views for visual in self._remembered(view, cache_salt)]
        return [replace(visual, position=at) for visual, at in zip(unplaced, positions, strict=True)]

    def _remembered(self, view: View, cache_salt: str) -> list[ImageInput]:
        key = view.picture.digest(), view.low_detail, cache_salt  # a quick answer tells that an image was seen
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        visuals = self._cropped(view)
        with self._lock:
            if key not in self._cache:
                self._cache[key] = visuals
                self._room -= _bytes(visuals)
            while self._room < 0:
                self._room += _bytes(self._cache.popitem(last=False)[1])
        return visuals

    def _cropped(self, view: View) -> list[ImageInput]:
        cropped = self._cropper.crop(view.picture.pixels(), view.low_detail)
        runs = [([crop], (1, 1)) for crop in cropped.crops] if self._spec.shuffle else [(cropped.crops, cropped.grid)]
        visuals = []
        for crops, grid in runs:
            digest = hashlib.sha256(repr(grid).encode())
            for crop in crops:
                digest.update(crop.data if crop.flags.c_contiguous else crop.tobytes())
            visuals.append(ImageInput(digest.digest(), 0, crops, grid))
        return visuals


def _bytes(visuals: Sequence[ImageInput]) -> int:
    return sum(crop.nbytes for visual in visuals for crop in visual.crops)
