"""The centre of each object of a kind."""

from collections.abc import Sequence

from engine.frontend.skills.context import SkillContext, SkillPrompt
from engine.frontend.skills.reader import Json
from engine.frontend.skills.shapes import Shapes, from_digits, from_heads
from engine.models.processor import SpatialRefs


def point(context: SkillContext, object: str, spatial_refs: SpatialRefs = ()) -> SkillPrompt:
    context.need_image()
    name, refs = context.text("object", object), context.refs(spatial_refs)
    if context.native:
        return from_heads(context, context.native.locate("point", name, refs), lambda: Shapes("points", 2, _point))
    question = f"Where is the center of each {name}? Answer with a list of [x, y] points."
    return from_digits(context, question, refs, "points", 2, _point)


def _point(numbers: Sequence[float]) -> Json:
    return {"x": numbers[0], "y": numbers[1]}
