"""Checks a value with the jsonschema library, within a budget.

The keywords replaced here are those that would run a caller's pattern without a timeout, or take time in the square
of the value's size. Every other keyword looks at the budget before it starts.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from math import inf
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from engine.constraints.schema.budget import Budget
from engine.constraints.schema.document import REGEX_FORMAT, Node, identity, pointer, printable
from engine.constraints.schema.patterns import Pattern

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Node], Errors]

_budget: ContextVar[Budget] = ContextVar("budget")


def fits(value: Any, node: Node, budget: Budget) -> bool:
    _budget.set(budget)
    return bool(_ANYTHING.evolve(schema=node).is_valid(value))


def fault(value: Any, node: Node, budget: Budget) -> str | None:
    """Where the value first breaks the schema."""
    _budget.set(budget)
    if not (error := next(_ANYTHING.evolve(schema=node).iter_errors(value), None)):
        return None
    rule = "" if error.validator == "enum" else f"{error.validator} in "  # it may have been written as const or false
    return f"the value at {printable(error.json_path)} breaks {rule}the schema at {pointer(error.schema.place)}"


def property_schemas(node: Node, name: str, budget: Budget) -> list[Node]:
    """Those of the node's schemas that a property of this name must fit."""
    found = [node["properties"][name]] if name in node.get("properties", ()) else []
    found += [each for pattern, each in node.get("patternProperties", {}).items() if pattern.found_in(name, budget)]
    return found or ([node["additionalProperties"]] if "additionalProperties" in node else [])


def _assertion(holds: Callable[[Any, Any], bool]) -> Keyword:
    def keyword(validator: Any, setting: Any, value: Any, node: Node) -> Errors:
        if not holds(setting, value):
            yield ValidationError("")

    return keyword


def _matches(pattern: Pattern, value: Any) -> bool:
    return not isinstance(value, str) or pattern.found_in(value, _budget.get())


def _is_regex(_: bool, value: Any) -> bool:
    try:
        return not isinstance(value, str) or bool(Pattern(value, _budget.get()))
    except ValueError:
        return False


def _is_multiple(step: float, value: Any) -> bool:
    """In decimal, as it was written: in binary, 0.07 is no multiple of 0.01."""
    return type(value) not in (int, float) or (abs(value) != inf and not Fraction(str(value)) % Fraction(str(step)))


def _is_unique(_: bool, value: Any) -> bool:
    return not isinstance(value, list) or len(set(map(identity, value))) == len(value)


def _properties(validator: Any, setting: Any, value: Any, node: Node) -> Errors:
    """The three keywords that share out an object's properties. The first that the node has acts for all."""
    first = next(node[key] for key in _SHARING if key in node)
    for name in value if isinstance(value, dict) and setting is first else ():
        for each in property_schemas(node, name, _budget.get()):
            yield from validator.descend(value[name], each, path=name)


def _applied(validator: Any, value: Any, node: Node) -> Iterator[Node]:
    """The node, and the schemas inside it that apply to the same value and that the value fits."""
    yield node
    inner = [each for key in ("allOf", "anyOf", "oneOf") for each in node.get(key, ())]
    if isinstance(value, dict):
        inner += [each for name, each in node.get("dependentSchemas", {}).items() if name in value]
    if "if" in node:
        keys = ("if", "then") if validator.evolve(schema=node["if"]).is_valid(value) else ("else",)
        inner += [node[key] for key in keys if key in node]
    for each in inner:
        if validator.evolve(schema=each).is_valid(value):
            yield from _applied(validator, value, each)


def _unevaluated_properties(validator: Any, rest: Node, value: Any, node: Node) -> Errors:
    names = list(value) if isinstance(value, dict) else []
    for each in _applied(validator, value, node) if names else ():
        _budget.get().check()
        if each is not node and "unevaluatedProperties" in each:
            return
        names = [name for name in names if not property_schemas(each, name, _budget.get())]
    for name in names:
        yield from validator.descend(value[name], rest, path=name)


def _unevaluated_items(validator: Any, rest: Node, value: Any, node: Node) -> Errors:
    left = list(range(len(value))) if isinstance(value, list) else []
    for each in _applied(validator, value, node) if left else ():
        _budget.get().check()
        if "items" in each or (each is not node and "unevaluatedItems" in each):
            return
        left = [at for at in left if at >= len(each.get("prefixItems", ()))]
        if "contains" in each:
            left = [at for at in left if not validator.evolve(schema=each["contains"]).is_valid(value[at])]
    for at in left:
        yield from validator.descend(value[at], rest, path=at)


def _timed(keyword: Keyword) -> Keyword:
    def timed(validator: Any, setting: Any, value: Any, node: Node) -> Errors:
        _budget.get().check()
        return keyword(validator, setting, value, node)

    return timed


_SHARING = ("properties", "patternProperties", "additionalProperties")
_KEYWORDS: dict[str, Keyword] = {
    **Draft202012Validator.VALIDATORS,
    **dict.fromkeys(_SHARING, _properties),
    "pattern": _assertion(_matches),
    "format": _assertion(_matches),
    REGEX_FORMAT: _assertion(_is_regex),
    "enum": _assertion(lambda values, value: identity(value) in values),
    "multipleOf": _assertion(_is_multiple),
    "uniqueItems": _assertion(_is_unique),
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
}
_ANYTHING = validators.extend(Draft202012Validator, {key: _timed(each) for key, each in _KEYWORDS.items()})(Node())
