"""Finds the places in a JSON reply at which any two replies to a schema have the same mask.

llguidance takes longest over a string that is near its maxLength, and cannot say when it is in a state that it has
seen. But where a string is bound by its length alone, and there is one way to read each object and array around it,
that state depends only on the keys and indices that lead there, and on the number of characters so far.
"""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_MARK = re.compile(rb'["{}\[\],]')
_STRING = re.compile(rb'((?:[^"\\]|\\.)*+)"', re.DOTALL)
_SHORT_ESCAPE = re.compile(r"\\[^u]")


@dataclass(eq=False, slots=True)
class Outline:
    """What is known of one value. Each field is empty unless the grammar has just one rule for that kind of value."""

    bounded: bool = False  # as a string, it has a maxLength and is otherwise free
    members: dict[bytes, "Outline"] = field(default_factory=dict)  # as an object
    item: "Outline | None" = None  # as an array
    counted: int = 0  # from this index on, the array's items are alike

    def forget(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            if kind == "string":
                self.bounded = False
            elif kind == "array":
                self.item = None
            elif kind == "object":
                self.members = {}


_UNKNOWN = Outline()


class _Level(NamedTuple):
    """An array or an object that is open."""

    outline: Outline
    is_array: bool
    commas: int
    value: Outline | None  # None until an object's key is complete
    name: bytes = b""  # that key, since members may share an outline


class Place(NamedTuple):
    levels: tuple[_Level, ...]
    string: bytes | None = None  # what an open string has so far

    def after(self, text: bytes) -> "Place":
        """`text` must be legal here."""
        levels, string = self
        while True:
            if string is not None:
                string += text
                if b'"' not in text or not (closed := _STRING.match(string)):
                    return Place(levels, string)
                text, string = string[closed.end() :], None
                if not (level := levels[-1]).value:
                    value = level.outline.members.get(closed[1], _UNKNOWN)
                    levels = (*levels[:-1], _Level(level.outline, False, level.commas, value, closed[1]))
            if not (mark := _MARK.search(text)):
                return Place(levels)
            text = text[mark.end() :]
            if mark[0] == b'"':
                string = b""
            else:
                levels = _after_mark(levels, mark[0])

    def key(self) -> Hashable:
        """Equal keys have equal masks. None says nothing."""
        if self.string is None or not (value := self.levels[-1].value) or not value.bounded:
            return None
        try:
            text = self.string.decode()
        except UnicodeDecodeError:  # within a character
            return None
        if "\\" in text and "\\" in (text := _SHORT_ESCAPE.sub(".", text)):
            return None
        return self.levels, len(text)


def start_of(root: Outline) -> Place:
    return Place((_Level(_UNKNOWN, False, 0, root),))


def _after_mark(levels: tuple[_Level, ...], mark: bytes) -> tuple[_Level, ...]:
    outline, is_array, commas, value, _ = levels[-1]
    if mark == b",":
        level = (min(commas + 1, outline.counted), value) if is_array else (commas + 1, None)
        return (*levels[:-1], _Level(outline, is_array, *level))
    if mark in b"]}":
        return levels[:-1] or levels
    value = value or _UNKNOWN
    return (*levels, _Level(value, True, 0, value.item or _UNKNOWN) if mark == b"[" else _Level(value, False, 0, None))
