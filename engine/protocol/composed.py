"""A grammar of Degas's own around those that a caller wrote."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.protocol.request import Grammar


class Part(NamedTuple):
    rule: str
    grammar: Grammar
    function: str | None = None  # the tool whose arguments it describes


@dataclass(frozen=True)
class Composed(Grammar):
    """`source` is Lark that uses the rules of `parts`. They are translated only where that can be stopped."""

    parts: tuple[Part, ...]


def parts_of(grammar: Grammar) -> tuple[Part, ...]:
    return grammar.parts if isinstance(grammar, Composed) else (Part("start", grammar),)
