"""Turns schemas that must all hold into cases, of which one must hold. A case has no allOf, anyOf, oneOf or if."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine.constraints.schema.budget import Budget
from engine.constraints.schema.document import Node
from engine.constraints.schema.validation import property_schemas

KINDS = frozenset(("null", "boolean", "integer", "fraction", "string", "array", "object"))
NUMBERS = frozenset(("integer", "fraction"))
NEVER = Node({"enum": {}})

Case = tuple[Node, ...]

_MOST_CASES, _MOST_EXCLUSIVE = 256, 100
# Cases that differ only in a condition are parsed side by side, so their properties slow every mask.
_MOST_CONDITIONAL_CASES, _MOST_CONDITIONAL_PROPERTIES = 32, 400
_KIND_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_LOGIC = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}


@dataclass(frozen=True, eq=False)
class Choice:
    options: Sequence[Node] | None  # None if they cannot be put as schemas
    condition: bool = False  # it only narrows a value whose shape comes from elsewhere
    negates: Node | None = None


@dataclass(frozen=True, eq=False)
class _Simple:
    node: Node


Part = Node | Choice


class Cases:
    def __init__(self, budget: Budget, conditions: bool) -> None:
        self.exact = True
        self._budget, self._conditions = budget, conditions
        self._parts: dict[Node, list[Node | Choice | _Simple]] = {}
        self._negations: dict[Node, Node] = {}
        self._kinds: dict[Node, frozenset[str]] = {}

    def flatten(self, nodes: Sequence[Node]) -> tuple[Part, ...]:
        """Simple nodes and choices, in the order in which they were written, which becomes that of the properties."""
        found: dict[Part, None] = {}
        seen: set[Node] = set()
        left: list[Node | Choice | _Simple] = [*reversed(nodes)]
        while left:
            if not isinstance(part := left.pop(), Node):
                found[part.node if isinstance(part, _Simple) else part] = None
            elif part not in seen:
                seen.add(part)
                left += reversed(self._split(part))
        self._budget.check()
        return tuple(found)

    def of(self, parts: tuple[Part, ...]) -> list[Case]:
        """A choice that would make too many cases is left to the validator. Unions within unions only add up."""
        done: list[Case] = []
        met: set[Choice] = set()
        left = deque([(parts, frozenset[Choice]())])
        while left:
            parts, decided = left.popleft()
            simple = tuple(each for each in parts if isinstance(each, Node))
            if self._clash(simple):
                continue
            choices = [each for each in parts if isinstance(each, Choice) and each not in decided]
            for choice in sorted(choices, key=lambda each: each.condition):
                if not (choice.negates is not None and self._clash(simple + self._simple([choice.negates]))):
                    options = self._options(choice, simple, len(done) + len(left), choice in met)
                    met.add(choice)
                    if options is not None:
                        at = len(parts) if choice.condition else parts.index(choice)
                        chosen = (tuple(dict.fromkeys(parts[:at] + each + parts[at:])) for each in options)
                        left += [(each, decided | {choice}) for each in chosen]
                        break
                    self.exact = False
                decided |= {choice}
            else:
                done.append(simple)
        return done

    def kinds(self, case: Case) -> frozenset[str]:
        for node in case:
            if node not in self._kinds:
                listed = frozenset(map(kind_of, node["enum"].values())) if "enum" in node else KINDS
                self._kinds[node] = listed & _named_kinds(node.get("type", node.get("kinds", KINDS)))
        return KINDS.intersection(*(self._kinds[node] for node in case))

    def of_property(self, case: Case, name: str) -> list[Node]:
        return [each for node in case for each in property_schemas(node, name, self._budget)]

    def _options(self, choice: Choice, simple: Case, others: int, again: bool) -> list[tuple[Part, ...]] | None:
        if choice.options is None or (choice.condition and not self._conditions and choice.options):
            return None
        options = [self.flatten([each]) for each in choice.options]
        options = [each for each in options if not self._clash(simple + tuple(n for n in each if isinstance(n, Node)))]
        most = _MOST_CASES if again else others + len(options)
        if choice.condition:
            properties = sum(len(node.get("properties", ())) for node in simple)
            most = min(_MOST_CONDITIONAL_CASES, max(2, _MOST_CONDITIONAL_PROPERTIES // (properties + 1)))
        return options if len(options) <= 1 or others + len(options) <= most else None

    def _simple(self, nodes: Sequence[Node]) -> Case:
        return tuple(each for each in self.flatten(nodes) if isinstance(each, Node))

    def _clash(self, case: Case, depth: int = 2) -> bool:
        """Whether it is plain that no value fits."""
        self._budget.check()
        if not (kinds := self.kinds(case)) or listed_values(case) == {}:
            return True
        if kinds != {"object"} or not depth or len(case) < 2:
            return False
        names = dict.fromkeys(name for node in case for name in node.get("required", ()))
        return any(self._clash(self._simple(self.of_property(case, name)), depth - 1) for name in names)

    def _split(self, node: Node) -> list[Node | Choice | _Simple]:
        if node in self._parts:
            return self._parts[node]
        # Without the node's other parts, the validator would take the unevaluated keywords to cover too much.
        keywords = {key.replace("unevaluated", "other"): value for key, value in node.items() if key not in _LOGIC}
        simple = [_Simple(Node(keywords, node.place))] if keywords else []
        parts: list[Node | Choice | _Simple] = [] if "properties" in node else [*simple]
        for key, value in node.items():
            if key == "properties":
                parts += simple
            elif key == "allOf":
                parts += value
            elif key == "anyOf":
                parts.append(Choice(value))
            elif key == "oneOf":
                parts.append(Choice([self._alone(value, at) for at in range(len(value))]))
            elif key == "not":
                parts.append(self._negated(value))
            elif key == "if" and node.keys() & {"then", "else"}:
                met, unmet = [value, node.get("then", Node())], [self._not(value), node.get("else", Node())]
                parts.append(Choice([Node({"allOf": met}), Node({"allOf": unmet})], condition=True))
            elif key == "dependentSchemas":
                for name, needed in value.items():
                    present = Node({"type": ["object"], "required": [name], "allOf": [needed]})
                    parts.append(Choice([Node({"properties": {name: NEVER}}), present], condition=True))
        self._parts[node] = parts
        return parts

    def _alone(self, options: Sequence[Node], at: int) -> Node:
        if len(options) > _MOST_EXCLUSIVE or not self._conditions:
            self.exact = False
            return options[at]
        return Node({"allOf": [options[at], *(self._not(each) for other, each in enumerate(options) if other != at)]})

    def _not(self, node: Node) -> Node:
        if node not in self._negations:
            self._negations[node] = Node({"not": node})
        return self._negations[node]

    def _negated(self, node: Node) -> Choice | _Simple:
        if node.keys() in ({"enum"}, {"pattern"}, {"format"}):  # the terminals can say these
            return _Simple(Node({"not": node} | ({} if "enum" in node else {"type": ["string"]})))
        ways = list(self._ways_to_break(node))
        return Choice(None if None in ways else [each for each in ways if each is not None], True, node)

    def _ways_to_break(self, node: Node) -> Iterator[Node | None]:
        for key, value in node.items():
            if key == "type":
                yield Node({"kinds": KINDS - _named_kinds(value)})
            elif key in ("enum", "pattern", "format"):
                yield Node({"not": Node({key: value})})
            elif key in _OPPOSITES:
                type, opposite, step = _OPPOSITES[key]
                yield Node({"type": [type], opposite: value + step})
            elif key == "required":
                yield from (Node({"type": ["object"], "properties": {name: NEVER}}) for name in value)
            elif key == "properties":
                for name, each in value.items():
                    yield Node({"type": ["object"], "required": [name], "properties": {name: self._not(each)}})
            elif key == "allOf":
                yield from map(self._not, value)
            elif key == "anyOf":
                yield Node({"allOf": [self._not(each) for each in value]})
            else:
                yield value if key == "not" else None


def listed_values(case: Case) -> dict[Hashable, Any] | None:
    """The values that all its enums have, if it has any enum."""
    if len(enums := [node["enum"] for node in case if "enum" in node]) < 2:
        return enums[0] if enums else None
    return {key: value for key, value in min(enums, key=len).items() if all(key in each for each in enums)}


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return _KIND_OF[type(value)]


def _named_kinds(types: Iterable[str]) -> frozenset[str]:
    return frozenset(kind for each in types for kind in (NUMBERS if each == "number" else [each]))
