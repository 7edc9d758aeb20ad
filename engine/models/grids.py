"""How many tiles a picture is cut into. Each model was trained with its own rule, roundings included."""

import math

from engine.protocol.spec import VisionSpec

Size = tuple[int, int]  # width and height, in pixels
Grid = tuple[int, int]  # rows and columns

_LONGEST_EDGE = 4096  # transformers' bound, whatever a config says


def scaled_size(size: Size, longest_edge: int) -> Size:
    """SmolVLM's first step: the longer side becomes `longest_edge`, and the shorter one even."""
    shorter = _shorter_side(size, longest_edge)
    size = _turned_like(size, longest_edge, max(shorter + shorter % 2, 1))
    if max(size) > _LONGEST_EDGE:
        size = _turned_like(size, _LONGEST_EDGE, max(_shorter_side(size, _LONGEST_EDGE), 1))
    return size


def abutting_grid(size: Size, side: int) -> Grid:
    """SmolVLM's tiles for a scaled picture, which is then stretched to fill them."""
    along = math.ceil(max(size) / side)
    columns, rows = _turned_like(size, along, max(math.ceil(_shorter_side(size, along * side) / side), 1))
    return rows, columns


def overlapping_grid(size: Size, spec: VisionSpec) -> Grid:
    """Moondream's tiles: as many as are allowed, in about the picture's shape."""
    margins, most = 2 * spec.margin * spec.patch, spec.most_crops - 1
    stride, width, height = spec.side - margins, size[0] - margins, size[1] - margins
    if min(width, height) <= stride:
        return 1, 1
    rows, columns = math.ceil(height / stride), math.ceil(width / stride)
    if rows * columns > most:
        shrink = math.sqrt(most / (rows * columns))
        # A long strip would still be over the limit, which Moondream's own code lets pass.
        return min(max(int(rows * shrink), 1), most), min(max(int(columns * shrink), 1), most)
    rows = max(rows, int(math.sqrt(most * height / width)))
    columns = max(columns, int(math.sqrt(most * width / height)))
    if rows * columns <= most:
        return rows, columns
    return (rows, most // rows) if columns > rows else (most // columns, columns)


def _shorter_side(size: Size, longer: int) -> int:
    """In floating point and in this order, since exact arithmetic would sometimes round the other way."""
    shape = size[0] / size[1]
    return int(longer / shape if size[0] >= size[1] else longer * shape)


def _turned_like(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
