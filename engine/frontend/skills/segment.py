"""The outline of one object. No model here has a head for it, so all of them spell a box and then a polygon.

The model writes shares of the image. The path is in shares of the box, as Moondream's clients expect it.
"""

from collections.abc import Sequence

from engine.frontend.skills.context import SkillContext, SkillPrompt
from engine.frontend.skills.reader import Json, Reader, Words
from engine.frontend.skills.shapes import SCALE, box, group_pattern, group_tokens, groups, numbers_in
from engine.models.processor import SpatialRefs

MAX_CORNERS = 24
_WHOLE_BOX = [(0.0, 0.0), (1.0, 0.0), (1.0, 1.0), (0.0, 1.0)]


def segment(context: SkillContext, object: str, spatial_refs: SpatialRefs = ()) -> SkillPrompt:
    context.need_image()
    name, refs, corner = context.text("object", object), context.refs(spatial_refs), group_pattern(2)
    question = (
        f"Give the bounding box of the {name} as [x_min, y_min, x_max, y_max], "
        f"and then its outline as a list of [x, y] points. {SCALE}"
    )
    pattern = rf" ?Box: {group_pattern(4)}\nOutline: \[{corner}(?:, {corner}){{2,{MAX_CORNERS - 1}}}\]"
    prompt = context.ask(question, refs, pattern)
    limit = context.limit(prompt, len(" Box: \nOutline: []") + group_tokens(4) + MAX_CORNERS * group_tokens(2))
    return SkillPrompt(prompt, limit, lambda: _Outline(context.words()), greedy=True)


class _Outline(Reader):
    """The deltas add up to the final path, so none is sent before the corners are known to enclose something."""

    def __init__(self, words: Words) -> None:
        self._words = words
        self._box: Json | None = None
        self._path = ""

    def add(self, token: int) -> list[Json]:
        self._words.add(token)
        numbers, frames = numbers_in(self._words.text), []
        if not self._box and len(numbers) >= 4:
            self._box = box(numbers[:4])
            frames.append({"type": "bbox", "bbox": self._box})
        if self._box:
            corners = [_in_box(corner, self._box) for corner in groups(numbers[4:], 2)]
            if _encloses(corners):
                frames += self._extend(_path(corners))
        return frames

    def finish(self) -> list[Json]:
        """Without an outline the path is the box's. Without a box it is empty."""
        frames = self._extend(f"{self._path or _path(_WHOLE_BOX)} Z") if self._box else []
        return [*frames, {"type": "final", **self.result(), "completed": True}]

    def result(self) -> Json:
        return {"path": self._path, "bbox": self._box}

    def _extend(self, path: str) -> list[Json]:
        added, self._path = path[len(self._path) :], path
        return [{"type": "path_delta", "chunk": added, "completed": False}] if added else []


def _in_box(corner: Sequence[float], box: Json) -> tuple[float, ...]:
    spans = (box["x_min"], box["x_max"]), (box["y_min"], box["y_max"])
    return tuple(
        round(min(max((value - low) / (high - low), 0.0), 1.0), 3) if high > low else 0.0
        for value, (low, high) in zip(corner, spans, strict=True)
    )


def _encloses(corners: Sequence[tuple[float, ...]]) -> bool:
    """Whether they do not all lie on one line."""
    away = [(x - corners[0][0], y - corners[0][1]) for x, y in corners if (x, y) != corners[0]]
    return any(abs(away[0][0] * y - away[0][1] * x) > 1e-9 for x, y in away[1:])


def _path(corners: Sequence[tuple[float, ...]]) -> str:
    return "M " + " L ".join(f"{x:g} {y:g}" for x, y in corners)
