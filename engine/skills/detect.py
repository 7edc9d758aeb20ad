"""A box around each object of a kind."""

from collections.abc import Sequence

from engine.skills.brief import Brief, Plan
from engine.skills.reader import Json
from engine.skills.shapes import Shapes, box, from_digits, from_heads

_OPENING = (1, 7235, 476, 2)


def detect(brief: Brief, object: str) -> Plan:
    brief.need_image()
    name = brief.text("object", object)
    if brief.native:
        return from_heads(brief, "detect", _OPENING, name, (), lambda: Shapes("objects", 4, _around_centre))
    question = f"Give the bounding box of each {name}. Answer with a list of [x_min, y_min, x_max, y_max] boxes."
    return from_digits(brief, question, (), "objects", 4, box)


def _around_centre(numbers: Sequence[float]) -> Json:
    x, y, width, height = numbers
    return box((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
