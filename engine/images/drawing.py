"""A skill's result, marked on the upright picture that its coordinates refer to."""

import re
from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageDraw

from engine.images.source_image import SourceImage

_INK, _WASH, _HALO = (255, 0, 160), (255, 0, 160, 80), (255, 255, 255)


def draw(image: object, result: Mapping[str, Any]) -> Image.Image:
    """A new image with the result's points, boxes, outline or grounding. `image` is as it was given to the skill."""
    canvas = SourceImage(image).pixels().copy()
    canvas.info = {}  # its EXIF would turn the picture a second time, and its colour profile may not be RGB's
    pen, line = ImageDraw.Draw(canvas, "RGBA"), max(1, round(max(canvas.size) / 300))

    def place(x: float, y: float) -> tuple[float, float]:
        return min(x * canvas.width, canvas.width - 1), min(y * canvas.height, canvas.height - 1)

    if corners := outline(result):
        pen.polygon([place(*corner) for corner in corners], _WASH, _INK, line)
    for box in [*result.get("objects", ()), *filter(None, [result.get("bbox")])]:
        edges = (*place(box["x_min"], box["y_min"]), *place(box["x_max"], box["y_max"]))
        pen.rectangle(edges, outline=_HALO, width=2 * line)  # one of the two colours shows on any picture
        pen.rectangle(edges, outline=_INK, width=line)
    points = [(point["x"], point["y"]) for point in result.get("points", ())]
    points += [point for span in result.get("reasoning", {}).get("grounding", ()) for point in span["points"]]
    for point in points:
        pen.circle(place(*point), 4 * line, _INK, _HALO, line)
    return canvas


def outline(result: Mapping[str, Any]) -> list[tuple[float, float]]:
    """The corners of a segment's path, in shares of the image rather than of its box."""
    if not (box := result.get("bbox")):
        return []
    width, height = box["x_max"] - box["x_min"], box["y_max"] - box["y_min"]
    corners = re.findall(r"[ML] (\S+) (\S+)", result["path"])
    return [(box["x_min"] + float(x) * width, box["y_min"] + float(y) * height) for x, y in corners]
