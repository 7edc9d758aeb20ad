"""The centre of each object of a kind."""

from collections.abc import Sequence

from engine.skills.brief import Brief, Plan, SpatialRefs
from engine.skills.reader import Json
from engine.skills.shapes import Shapes, from_digits, from_heads

_OPENING = (1, 2581, 2)


def point(brief: Brief, object: str, spatial_refs: SpatialRefs = ()) -> Plan:
    brief.need_image()
    name, refs = brief.text("object", object), brief.refs(spatial_refs)
    if brief.native:
        return from_heads(brief, "point", _OPENING, name, refs, lambda: Shapes("points", 2, _point))
    question = f"Where is the center of each {name}? Answer with a list of [x, y] points."
    return from_digits(brief, question, refs, "points", 2, _point)


def _point(numbers: Sequence[float]) -> Json:
    return {"x": numbers[0], "y": numbers[1]}
