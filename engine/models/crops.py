"""From a picture to the bytes that a model's tower reads. Pillow's resizing and numpy's copies release the GIL."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from engine.models.grids import Grid, Size, abutting_grid, overlapping_grid, scaled_size
from engine.models.preprocessor import read_preprocessor
from engine.protocol.spec import VisionSpec

Crop = NDArray[np.uint8]  # [patches, patch_bytes], row by row; a patch is by channel, row and column

# A filter's weights take 48 bytes for each pixel of a side, so a longer one is first shrunk by averaging.
_LONGEST_FILTERED = 2**16


@dataclass(frozen=True)
class Cropped:
    """SmolVLM: the tiles row by row and then the whole picture, or with a grid of (0, 0) the whole picture alone.

    Moondream: the whole picture and then the tiles.
    """

    crops: list[Crop]
    grid: Grid


class Cropper:
    """Thread-safe. Raises DegasError if the folder asks for pixels prepared in a way that is not implemented."""

    def __init__(self, folder: Path, spec: VisionSpec) -> None:
        self._spec = spec
        self._preprocessor = read_preprocessor(folder, spec) if spec.shuffle else None
        self._filter = Image.Resampling(self._preprocessor.resample) if self._preprocessor else Image.Resampling.LANCZOS
        self._margins = 2 * spec.margin * spec.patch
        self._stride = spec.side - self._margins

    def grid(self, width: int, height: int, low_detail: bool = False) -> Grid:
        if not self._preprocessor:
            return (1, 1) if low_detail else overlapping_grid((width, height), self._spec)
        if low_detail or not self._preprocessor.tiles:
            return 0, 0
        grid = abutting_grid(scaled_size((width, height), self._preprocessor.longest_edge), self._spec.side)
        return (0, 0) if grid == (1, 1) else grid

    def crop(self, image: Image.Image, low_detail: bool = False) -> Cropped:
        """`image` is in RGB."""
        grid = self.grid(image.width, image.height, low_detail)
        if not self._preprocessor:
            whole = self._tiles(self._fitted(image, (1, 1)))
            return Cropped(whole + (whole if grid == (1, 1) else self._tiles(self._fitted(image, grid))), grid)
        # Each resizing starts from the one before, as in transformers. A shortcut would give other pixels.
        image, tiles = self._resized(image, scaled_size(image.size, self._preprocessor.longest_edge)), []
        if grid != (0, 0):
            image = self._fitted(image, grid)
            tiles = self._tiles(image)
        return Cropped(tiles + self._tiles(self._fitted(image, (1, 1))), grid)

    def _fitted(self, image: Image.Image, grid: Grid) -> Image.Image:
        height, width = (tiles * self._stride + self._margins for tiles in grid)
        return self._resized(image, (width, height))

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        if image.size == size:
            return image
        return image.resize(size, self._filter, reducing_gap=3.0 if max(image.size) > _LONGEST_FILTERED else None)

    def _tiles(self, image: Image.Image) -> list[Crop]:
        across, patch = self._spec.across, self._spec.patch
        used = across * patch  # a side need not be a multiple of the patch
        planes = [np.asarray(band) for band in image.split()]
        tops, lefts = (range(0, length - self._margins, self._stride) for length in (image.height, image.width))
        tiles = []
        for top in tops:
            for left in lefts:
                tile = np.empty((across, across, 3, patch, patch), np.uint8)
                for channel, plane in enumerate(planes):
                    square = plane[top : top + used, left : left + used]
                    tile[:, :, channel] = square.reshape(across, patch, across, patch).swapaxes(1, 2)
                tiles.append(tile.reshape(across**2, -1))
        return tiles
