"""Which of the tower's lines each image token is made of.

A table has `group` lines for each token, which the projector reads side by side. Each lists the tower's lines that
are averaged into it, and is filled up with -1.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from engine.protocol.spec import VisionSpec

Table = NDArray[np.int32]  # [tokens * group, most_sources]


@cache
def sources(spec: VisionSpec, grid: tuple[int, int]) -> Table:
    if spec.shuffle:
        blocks = np.arange(spec.patches, dtype=np.int32).reshape(
            -1, spec.shuffle, spec.across // spec.shuffle, spec.shuffle
        )
        return blocks.transpose(0, 2, 1, 3).reshape(-1, 1)
    # The whole picture's patch, beside the mean of the same part of the stitched tiles.
    table = np.full((spec.across, spec.across, 2, most_sources(spec)), -1, np.int32)
    table[:, :, 0, 0] = np.arange(spec.patches).reshape(spec.across, spec.across)
    (tile_y, y), (tile_x, x) = (_stitched(spec, tiles) for tiles in grid)
    lines = (1 + tile_y[:, None] * grid[1] + tile_x) * spec.patches + y[:, None] * spec.across + x
    for row, rows in enumerate(_windows(spec, len(y))):
        for column, columns in enumerate(_windows(spec, len(x))):
            window = lines[rows, columns].ravel()
            table[row, column, 1, : len(window)] = window
    return table.reshape(-1, table.shape[-1])


@cache
def most_sources(spec: VisionSpec) -> int:
    if spec.shuffle:
        return 1

    def widest(tiles: int) -> int:
        return max(window.stop - window.start for window in _windows(spec, len(_stitched(spec, tiles)[0])))

    tiles = spec.most_crops - 1
    return max(
        widest(rows) * widest(columns) for rows in range(1, tiles + 1) for columns in range(1, tiles // rows + 1)
    )


def _stitched(spec: VisionSpec, tiles: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Along one side, the tile and the place in it of each patch, once the inner margins are dropped."""
    stride = spec.across - 2 * spec.margin
    places = np.arange(tiles * stride + 2 * spec.margin)
    tile = ((places - spec.margin) // stride).clip(0, tiles - 1)
    return tile, places - tile * stride


def _windows(spec: VisionSpec, length: int) -> list[slice]:
    """Those of adaptive average pooling."""
    return [slice(at * length // spec.across, -(-(at + 1) * length // spec.across)) for at in range(spec.across)]
