"""Reads a JSON Schema of any draft into one form, with its references followed and its keywords checked."""

import json
import math
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from jsonschema_specifications import REGISTRY  # the drafts' own schemas; it has no way to fetch another
from referencing import Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT7, DRAFT202012, specification_with

from engine.constraints.schema.budget import Budget
from engine.constraints.schema.formats import FORMATS
from engine.constraints.schema.patterns import Pattern
from engine.errors import RequestError

MAX_PATTERNS_SIZE = 100_000
REGEX_FORMAT = "format regex"  # a keyword of its own, since no pattern describes it

Place = tuple[()] | tuple["Place", str | int]  # the parent's, and a key

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_SUBSCHEMAS = {"not", "if", "then", "else", "items", "contains", "additionalProperties", "propertyNames"}
_SUBSCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_MALFORMED = (AttributeError, TypeError, ValueError, LookupError)  # `referencing` trusts the shape of what it walks


class Node(dict[str, Any]):
    """One schema, in draft 2020-12's keywords. Nodes may form cycles, so each is equal only to itself.

    A `$ref` has become a member of `allOf`, `const` an `enum`, and every dependency one of `dependentSchemas`.
    `pattern`, `format` and the keys of `patternProperties` are Patterns. `enum` maps `identity(value)` to the value.
    """

    def __init__(self, keywords: dict[str, Any] | None = None, place: Place | None = None) -> None:
        super().__init__(keywords or {})
        self.place = place  # None if the caller did not write it

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return "schema"

    @cached_property
    def in_place(self) -> list["Node"]:
        """The schemas that apply to the same value as this one."""
        listed = [each for key in ("allOf", "anyOf", "oneOf") for each in self.get(key, ())]
        single = [self[key] for key in ("not", "if", "then", "else") if key in self]
        return [*listed, *single, *self.get("dependentSchemas", {}).values()]


def identity(value: Any) -> Hashable:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value if isinstance(value, str) else repr(value).encode()
    # As text, since a caller could choose numbers whose hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value).encode()


def enum_of(values: Iterable[Any]) -> dict[Hashable, Any]:
    return {identity(value): value for value in values}


def pointer(place: Place | None) -> str:
    keys = []
    while place:
        place, key = place
        keys.append(str(key)[:80].replace("~", "~0").replace("/", "~1"))
    return printable("/".join(["#", *reversed(keys)]))


def printable(text: str) -> str:
    text = text if len(text) <= 300 else f"{text[:100]}...{text[-200:]}"
    return text.encode(errors="backslashreplace").decode()


def refusal(place: Place | None, fault: str) -> RequestError:
    return RequestError(f"the JSON schema is invalid at {pointer(place)}: {printable(fault)}", "grammar")


class Document:
    def __init__(self, source: str, budget: Budget) -> None:
        """Raises RequestError. Only what the root leads to is read, so an unused definition can do no harm."""
        try:
            written = json.loads(source)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the JSON schema is not valid JSON: {error}", "grammar") from None
        self.patterns: dict[str, Pattern] = {}
        self._patterns_size, self._budget = 0, budget
        self._places, self._nodes = _places(written), dict[int, Node]()
        self._unread: list[tuple[Node, dict[str, Any], Any]] = []
        self._draft, self._resolver = _resolver(written)
        self.root = self._node(written, (), self._resolver)
        while self._unread:
            budget.check()
            self._read(*self._unread.pop())
        try:
            TopologicalSorter({node: node.in_place for node in self._nodes.values()}).prepare()
        except CycleError as error:
            raise refusal(error.args[1][0].place, "it refers to itself without going into the value") from None
        del self._places, self._nodes, self._resolver

    def _node(self, written: Any, place: Place, resolver: Any, entered: bool = False) -> Node:
        if isinstance(written, bool):
            return Node({} if written else {"enum": {}}, place)
        if not isinstance(written, dict):
            raise refusal(place, "a schema must be an object, true or false")
        if id(written) not in self._nodes:
            self._nodes[id(written)] = node = Node(place=self._places.get(id(written), place))
            if place and not entered:
                with suppress(*_MALFORMED):
                    resolver = resolver.in_subresource(self._draft.create_resource(written))
            self._unread.append((node, written, resolver))
        return self._nodes[id(written)]

    def _read(self, node: Node, written: dict[str, Any], resolver: Any) -> None:
        for key, value in written.items():
            place: Any = (node.place, key)
            if value is None and key not in ("const", "type"):
                continue  # as many languages write a field that was not set
            if key == "$ref":
                node.setdefault("allOf", []).append(self._target(value, place, resolver))
            elif key in ("$dynamicRef", "$recursiveRef"):
                raise refusal(place, f"{key} is not supported; use $ref")
            elif key in ("allOf", "anyOf", "oneOf", "prefixItems") or (key == "items" and isinstance(value, list)):
                members = enumerate(_shaped(value, list, place))
                nodes = [self._node(each, (place, at), resolver) for at, each in members]
                node.setdefault("prefixItems" if key == "items" else key, []).extend(nodes)
            elif key in _SUBSCHEMAS:
                node[key] = self._node(value, place, resolver)
            elif key == "additionalItems" and isinstance(written.get("items"), list):
                node["items"] = self._node(value, place, resolver)
            elif key in ("properties", "patternProperties"):
                node[key] = {}
                for name, each in _shaped(value, dict, place).items():
                    named = name if key == "properties" else self._pattern(name, place)
                    node[key][named] = self._node(each, (place, name), resolver)
            elif key in ("dependencies", "dependentRequired", "dependentSchemas"):
                needs = node.setdefault("dependentSchemas", {})
                for name, each in _shaped(value, dict, place).items():
                    if isinstance(each, list):
                        need = Node({"required": _names(each, (place, name))}, (place, name))
                    else:
                        need = self._node(each, (place, name), resolver)
                    needs[name] = Node({"allOf": [needs[name], need]}, place) if name in needs else need
            elif key == "pattern":
                node[key] = self._pattern(_shaped(value, str, place), place)
            else:
                _read_assertion(node, written, key, place)
        if flagged := [
            name for name, each in (written.get("properties") or {}).items() if _calls_itself_required(each)
        ]:
            node["required"] = [*node.get("required", ()), *flagged]

    def _target(self, reference: Any, place: Place, resolver: Any) -> Node:
        _shaped(reference, str, place)
        # Many schemas give their parts ids, and still mean the whole document by "#".
        for each in (resolver, self._resolver):
            with suppress(Unresolvable, *_MALFORMED):
                found = each.lookup(reference)
                return self._node(found.contents, place, found.resolver, entered=True)
        hint = "" if reference.startswith("#") else "; no other document is fetched, so put it under $defs"
        raise refusal(place, f"{reference[:200]} is not in this schema{hint}")

    def _pattern(self, source: str, place: Place) -> Pattern:
        if source not in self.patterns:
            try:
                self.patterns[source] = Pattern(source, self._budget)
            except ValueError as error:
                raise refusal(place, f"the pattern {source[:60]} cannot be read: {error}") from None
            self._patterns_size += self.patterns[source].size
            if self._patterns_size > MAX_PATTERNS_SIZE:
                limit = f"{MAX_PATTERNS_SIZE:,} terms, with each repeat written out its least number of times"
                raise refusal(place, f"a schema's patterns may have {limit}")
        return self.patterns[source]


def _calls_itself_required(written: Any) -> bool:
    """As in draft 3, and in many tools that are written by hand."""
    return isinstance(written, dict) and written.get("required") is True


def _read_assertion(node: Node, written: dict[str, Any], key: str, place: Place) -> None:
    value = written[key]
    if key == "type":
        node[key] = value if isinstance(value, list) else [value]
        if unknown := [each for each in node[key] if each not in _TYPES]:
            raise refusal(place, f"{json.dumps(unknown[0])[:60]} is not one of {', '.join(_TYPES)}")
    elif key in ("enum", "const"):
        values = [value] if key == "const" else _shaped(value, list, place)
        try:
            json.dumps(values, allow_nan=False)
        except ValueError:
            raise refusal(place, "JSON has no NaN or Infinity") from None
        found = enum_of(values)
        node["enum"] = {each: found[each] for each in found if each in node.get("enum", found)}
    elif key == "required" and not isinstance(value, bool):
        node[key] = _names(value, place)
    elif key == "uniqueItems" and _shaped(value, bool, place):
        node[key] = True
    elif key == "format" and isinstance(value, str) and value in FORMATS:
        node[key] = FORMATS[value]
    elif key == "format" and value == "regex":
        node[REGEX_FORMAT] = True
    elif key in _COUNTS:
        if _number(value, place) < 0 or value % 1:
            raise refusal(place, "it must be a whole number, 0 or more")
        node[key] = int(value)
    elif key == "multipleOf":
        if _number(value, place) <= 0:
            raise refusal(place, "it must be more than 0")
        node[key] = value
    elif value == (-math.inf if key.endswith("inimum") else math.inf):
        pass  # as a bound, it is none
    elif key in _BOUNDS:
        node[_BOUNDS[key] if written.get(_BOUNDS[key]) is True else key] = _number(value, place)  # as in draft 4
    elif key in _BOUNDS.values() and not isinstance(value, bool):
        node[key] = _number(value, place)


def _shaped(value: Any, shape: type, place: Place) -> Any:
    if not isinstance(value, shape):
        names = {list: "an array", dict: "an object", str: "a string", bool: "true or false"}
        raise refusal(place, f"it must be {names[shape]}")
    return value


def _names(value: Any, place: Place) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise refusal(place, "it must be an array of the names of properties")
    return value


def _number(value: Any, place: Place) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**1024:
        raise refusal(place, "it must be a finite number")
    return value


def _places(written: Any) -> dict[int, Place]:
    places: dict[int, Place] = {}
    left: list[tuple[Any, Place]] = [(written, ())]
    while left:
        value, place = left.pop()
        if isinstance(value, dict | list):
            places[id(value)] = place
            members = value.items() if isinstance(value, dict) else enumerate(value)
            left += [(each, (place, key)) for key, each in members]
    return places


def _resolver(written: Any) -> tuple[Any, Any]:
    """The draft, which decides what an id is, and a resolver at the root."""
    named = written.get("$schema") if isinstance(written, dict) else None
    draft = specification_with(named, default=DRAFT202012) if isinstance(named, str) else DRAFT202012
    for each in (draft, DRAFT7):
        with suppress(*_MALFORMED):
            root = each.create_resource(written)
            return each, REGISTRY.with_resource(root.id() or "", root).crawl().resolver(root.id() or "")
    return draft, REGISTRY.with_resource("", Specification.OPAQUE.create_resource(written)).resolver()
