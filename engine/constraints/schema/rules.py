"""A Lark grammar in the making. What leads nowhere is left out, so that a reply never runs into a dead end."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.constraints.schema.budget import Budget

MAX_LARK_CHARACTERS = 2**20
_MOST_PROBED_CHARACTERS = 2**17
_BYTES = LLTokenizer("byte")
_TERMINAL = re.compile(r"\bT_\d+")


class TooLarge(Exception):
    pass


class Times(NamedTuple):
    rule: int
    least: int
    most: int | None


Symbol = int | Times | str  # a rule's number, or Lark that is known to match something
Option = tuple[Symbol, ...]


def counted(text: str, least: int, most: int | None) -> str:
    return f"{text}{{{least},{'' if most is None else most}}}"


class Rules:
    def __init__(self, budget: Budget) -> None:
        self.exact = True  # every text of the grammar fits the schema
        self._budget, self._size = budget, 0
        self._options: list[Sequence[Option]] = []
        self._numbers: dict[tuple[Option, ...], int] = {}
        self._names: dict[str, str] = {}  # of terminals, by their definitions
        self._terminals: dict[str, str] = {}
        self._verbatim: dict[str, str] = {}
        self._probed: dict[str, bool | None] = {}

    def reserve(self) -> int:
        self._options.append(())
        return len(self._options) - 1

    def define(self, rule: int, options: Sequence[Option]) -> None:
        self._spend(sum(6 + 6 * len(option) for option in options))
        self._options[rule] = options

    def rule(self, *options: Option) -> int:
        if options not in self._numbers:
            self._numbers[options] = self.reserve()
            self.define(self._numbers[options], options)
        return self._numbers[options]

    def terminal(self, definition: str) -> str:
        if _TERMINAL.fullmatch(definition):
            return definition
        if definition not in self._names:
            self._spend(len(definition) + 8)
            self._names[definition] = name = f"T_{len(self._names)}"
            self._terminals[name] = definition
        return self._names[definition]

    def verbatim(self, template: str) -> str:
        """Adds lines of Lark in which each `@` stands for a new name, and gives that name."""
        if template not in self._verbatim:
            self._spend(len(template))
            self._verbatim[template] = f"v{len(self._verbatim)}"
        return self._verbatim[template]

    def matches_something(self, terminal: str) -> bool | None:
        """Asks llguidance, which gives None if it finds the question too hard."""
        if terminal not in self._probed:
            self._budget.check()
            lark = "\n".join([f"start: {terminal}", *self._definitions([terminal])])
            self._probed[terminal] = probe(lark) if len(lark) <= _MOST_PROBED_CHARACTERS else None
        return self._probed[terminal]

    def dead_end(self, start: int) -> list[int]:
        """Nothing if `start` matches some text. Otherwise rules that match none, each needed by the one before."""
        alive, path = self._alive(), dict[int, None]()
        while start not in alive and start not in path:
            path[start] = None
            needed = [each for option in self._options[start][-1:] for each in _needs(option) if each not in alive]
            start = needed[0] if needed else start
        return list(path)

    def lark(self, start: int) -> str:
        alive, lines, seen, left = self._alive(), [f"start: r{start}"], {start}, [start]

        def written(symbol: Symbol) -> str:
            if isinstance(symbol, str):
                return symbol
            rule = symbol if isinstance(symbol, int) else symbol.rule
            if rule not in alive or (isinstance(symbol, Times) and symbol.most == 0):
                return ""
            if rule not in seen:
                seen.add(rule)
                left.append(rule)
            return f"r{rule}" if isinstance(symbol, int) else counted(f"r{rule}", symbol.least, symbol.most)

        while left:
            rule = left.pop()
            options = [each for each in self._options[rule] if alive.issuperset(_needs(each))]
            lines.append(f"r{rule}: " + " | ".join(" ".join(map(written, each)).strip() or '""' for each in options))
        lines += [template.replace("@", name) for template, name in self._verbatim.items()]
        return "\n".join([*lines, *self._definitions(lines), ""])

    def _alive(self) -> set[int]:
        waiting, ready = defaultdict(list), []
        for rule, options in enumerate(self._options):
            for option in options:
                needs = set(_needs(option))
                for each in needs:
                    waiting[each].append((rule, needs))
                if not needs:
                    ready.append(rule)
        alive = set(ready)
        while ready:
            for rule, needs in waiting.pop(done := ready.pop(), ()):
                needs.discard(done)
                if not needs and rule not in alive:
                    alive.add(rule)
                    ready.append(rule)
        return alive

    def _definitions(self, lines: Iterable[str]) -> list[str]:
        found, left = {}, list(lines)
        while left:
            for name in _TERMINAL.findall(left.pop()):
                if name not in found and name in self._terminals:
                    found[name] = f"{name}: {self._terminals[name]}"
                    left.append(self._terminals[name])
        return list(found.values())

    def _spend(self, characters: int) -> None:
        self._budget.check()
        self._size += characters
        if self._size > MAX_LARK_CHARACTERS:
            raise TooLarge


def _needs(option: Option) -> list[int]:
    needed = [each for each in option if isinstance(each, int)]
    return needed + [each.rule for each in option if isinstance(each, Times) and each.least]


def probe(lark: str) -> bool | None:
    """Whether a grammar's text can begin at all. None if llguidance cannot compile it, or cannot tell quickly."""
    limits = LLParserLimits(initial_lexer_fuel=100_000, step_lexer_fuel=50_000, precompute_large_lexemes=False)
    matcher = LLMatcher(_BYTES, lark + '\n%llguidance {"no_forcing": true}', log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()
    return True if not matcher.is_error() else False if matcher.get_error().startswith("NoExtensionBias") else None
