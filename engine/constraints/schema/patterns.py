"""A schema's regular expressions, read once so that the grammar and the validator give them one meaning.

The dialect is ECMA-262's, with what pydantic's users bring from Python and Rust: flags, `(?P<name>`, `\\A`, `\\z`.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import regex

from engine.constraints.schema.budget import Budget, OutOfTime
from engine.constraints.schema.characters import (
    EVERY,
    Characters,
    common,
    complement,
    in_both_cases,
    of_class,
    single,
    union,
)

MAX_PATTERN_CHARACTERS = 16_384
UNBOUNDED = 2**24  # no reply is this long, so a greater bound is none
_DEEPEST, _MOST_RUNS = 40, 40_000

_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES: dict[str, Characters] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": union([(0x2000, 0x200A), *(single(each)[0] for each in _SPACES)]),
}
_DOT = complement(union(single(each)[0] for each in "\n\r\u2028\u2029"))
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "0": "\0", "b": "\b"}
_POSIX_CLASS = r"\[:\^?(alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit):\]"
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class OneOf:
    characters: Characters


@dataclass(frozen=True)
class Parentheses:
    options: tuple[tuple["Term", ...], ...]
    opening: str = "(?:"  # or that of a capture or a lookaround


@dataclass(frozen=True)
class Repeat:
    term: "Term"
    least: int
    most: int | None


@dataclass(frozen=True)
class Assertion:
    """An anchor, a boundary or a backreference, as the `regex` module writes it."""

    text: str


Term = OneOf | Parentheses | Repeat | Assertion
START, END = Assertion(r"\A"), Assertion(r"\Z")


class Pattern:
    def __init__(self, source: str, budget: Budget) -> None:
        """Raises ValueError."""
        if len(source) > MAX_PATTERN_CHARACTERS:
            raise ValueError(f"it has {len(source):,} characters but may have {MAX_PATTERN_CHARACTERS:,}")
        self.source, self.term = source, _Parser(source, budget).whole()
        self.size = _size(self.term)

    def __repr__(self) -> str:
        return "pattern"

    @cached_property
    def compiled(self) -> Any:
        return regex.compile(_written(self.term), regex.ASCII, cache_pattern=False)

    def found_in(self, text: str, budget: Budget) -> bool:
        try:
            return bool(self.compiled.search(text, timeout=budget.check(), concurrent=True))
        except TimeoutError:
            raise OutOfTime from None


def _size(term: Term) -> int:
    """The `regex` module copies a term for each time that it must occur."""
    match term:
        case Parentheses(options):
            return 1 + sum(_size(each) for option in options for each in option)
        case Repeat(inner, least):
            return (least + 1) * _size(inner)
        case OneOf(characters):
            return 1 + len(characters) // 8
    return 1


def _written(term: Term) -> str:
    match term:
        case OneOf(characters):
            runs = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in characters)
            return f"[{runs}]" if runs else "(?!)"
        case Parentheses(options, opening):
            return opening + "|".join("".join(map(_written, option)) for option in options) + ")"
        case Repeat(inner, least, most):
            return f"(?:{_written(inner)}){{{least},{'' if most is None else most}}}"
    return term.text


class _Parser:
    def __init__(self, source: str, budget: Budget) -> None:
        self._source, self._at, self._budget = source, 0, budget
        self._flags: set[str] = set()
        self._captures: list[str | None] = []  # their names
        self._runs = 0

    def whole(self) -> Parentheses:
        group = Parentheses(self._options(0))
        if self._at < len(self._source):
            raise ValueError("a ) closes no group")
        return group

    def _take(self, syntax: str) -> Any:
        if found := _syntax(syntax).match(self._source, self._at):
            self._at = found.end()
        return found

    def _options(self, depth: int) -> tuple[tuple[Term, ...], ...]:
        if depth > _DEEPEST:
            raise ValueError(f"its groups are nested more than {_DEEPEST} deep")
        options: list[list[Term]] = [[]]
        while self._source[self._at : self._at + 1] not in ("", ")"):
            self._budget.check()
            if self._take(r"\|"):
                options.append([])
            elif flags := self._take(r"\(\?([imsux]*)(?:-([imsux]+))?\)"):
                self._flags = (self._flags | set(flags[1])) - set(flags[2] or "")
            elif "x" in self._flags and self._take(r"\s+|#[^\n]*"):
                continue
            elif count := self._take(r"(?:([*+?])|\{ *(\d{1,20}|(?=, *\d)) *(?:(,) *(\d{0,20}) *)?\})\??"):
                if not options[-1]:
                    raise ValueError(f"{count[0]} has nothing to repeat")
                options[-1].append(self._repeated(options[-1].pop(), count))
            else:
                options[-1].append(self._atom(depth))
        return tuple(map(tuple, options))

    def _repeated(self, term: Term, count: Any) -> Repeat:
        if isinstance(term, Repeat) and isinstance(term.term, Repeat):
            raise ValueError(f"{count[0]} repeats a repeat; put that in a group")
        if count[1]:
            return Repeat(term, *_COUNTS[count[1]])
        least, most = int(count[2] or 0), int(count[4] or UNBOUNDED) if count[3] else int(count[2])
        if most < least:
            raise ValueError(f"{count[0]} has its bounds out of order")
        return Repeat(term, least, most if most < UNBOUNDED else None)

    def _atom(self, depth: int) -> Term:
        if self._take(r"\("):
            return self._group(depth)
        if mark := self._take(r"[$^]|\\[AZzbB]"):
            if "m" in self._flags and mark[0] in "^$":
                return Assertion(f"(?m:{mark[0]})")
            return START if mark[0] in ("^", r"\A") else Assertion(mark[0]) if mark[0] in (r"\b", r"\B") else END
        if reference := self._take(r"\\([1-9]\d?)|\\k<(\w+)>"):
            number = self._captures.index(reference[2]) + 1 if reference[2] in self._captures else 0
            if not 0 < (number := int(reference[1]) if reference[1] else number) <= len(self._captures):
                raise ValueError(f"{reference[0]} refers to no earlier group")
            return Assertion(rf"(?({number})\g<{number}>)")
        negated = False
        if self._take(r"\."):
            characters = EVERY if "s" in self._flags else _DOT
        elif opening := self._take(r"\[(\^?)"):
            characters, negated = self._class(), bool(opening[1])
        else:
            characters = self._member()
        characters = in_both_cases(characters) if "i" in self._flags else characters
        self._runs += len(characters)
        if self._runs > _MOST_RUNS:
            raise ValueError("its character classes are too large")
        return OneOf(complement(characters) if negated else characters)

    def _group(self, depth: int) -> Parentheses:
        outer, opening = self._flags, "(?:"
        if look := self._take(r"\?<?[=!]"):
            opening = "(" + look[0]
        elif flags := self._take(r"\?([imsux]*)(?:-([imsux]+))?:"):
            self._flags = (outer | set(flags[1])) - set(flags[2] or "")
        elif capture := self._take(r"\?P?<([\w$]+)>|(?!\?)"):
            opening = "("
            self._captures.append(capture[1] or "")
        else:
            raise ValueError(f"({self._source[self._at : self._at + 2]} begins no known kind of group")
        options = self._options(depth + 1)
        if not self._take(r"\)"):
            raise ValueError("a ( is unclosed")
        self._flags = outer
        return Parentheses(options, opening)

    def _class(self) -> Characters:
        runs: set[tuple[int, int]] = set()
        # In ECMA-262 a first ] closes the class. Elsewhere it is a member, as it must be here if a lone one follows.
        if self._take(r"\](?=(?:\\.|[^\[\]\\])*\])"):
            runs.update(single("]"))
        while not self._take(r"\]"):
            self._budget.check()
            if inner := self._take(r"&&\[(\^?)"):
                runs = set(common(union(runs), complement(self._class()) if inner[1] else self._class()))
                continue
            named = self._take(_POSIX_CLASS)
            first = of_class(f"(?a)[{named[0]}]") if named else self._member()
            if _is_single(first) and self._take(r"-(?!\]|\\[dwspDWSP]|$)"):
                if (last := self._member())[0] < first[0]:
                    raise ValueError(f"the range {chr(first[0][0])}-{chr(last[0][0])} is out of order")
                first = ((first[0][0], last[0][0]),)
            runs.update(first)
        return union(runs)

    def _member(self) -> Characters:
        if plain := self._take(r"[^\\]"):
            return single(plain[0])
        if letter := self._take(r"\\([dwsDWS])"):
            return _CLASSES[letter[1]] if letter[1].islower() else complement(_CLASSES[letter[1].lower()])
        if named := self._take(r"\\[pP](?:\{[\w =:^&-]+\}|[A-Z])"):
            try:
                return of_class(named[0])
            except regex.error:
                raise ValueError(f"{named[0]} names no Unicode property") from None
        if pair := self._take(r"\\u((?i:d[89ab]\p{AHex}{2}))\\u((?i:d[c-f]\p{AHex}{2}))"):
            return single(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._take(r"\\(?|x(\p{AHex}{2})|u(\p{AHex}{4})|U(\p{AHex}{8})|[ux]\{(\p{AHex}{1,6})\})"):
            return single(chr(min(int(code[1], 16), EVERY[0][1])))
        if control := self._take(r"\\c([A-Za-z])"):
            return single(chr(ord(control[1]) % 32))
        if escaped := self._take(r"\\(.)"):
            return single(_CONTROLS.get(escaped[1], escaped[1]))
        raise ValueError("it ends inside a class or an escape")


def _is_single(characters: Characters) -> bool:
    return len(characters) == 1 and characters[0][0] == characters[0][1]


@cache
def _syntax(text: str) -> Any:
    return regex.compile(text, regex.DOTALL)
