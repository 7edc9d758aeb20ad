"""The terminals of JSON numbers.

llguidance's own ranges refuse some spellings of a number that is in range, such as 0.10 and 1e-5. A model that has
begun one would be forced to write another number.
"""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction

from engine.constraints.schema.document import Node
from engine.constraints.schema.rules import Rules, probe

_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_EXPONENT = r"[eE](-[0-9]+|\+?([0-2]?[0-9]{1,2}|30[0-8]))"  # a float holds no more
_MANTISSA = "[1-9]" + _FRACTION
_GREATEST_DIVISOR = 10_000  # llguidance keeps a state for each remainder, and its limits do not count them
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def number(rules: Rules, nodes: Sequence[Node], kinds: frozenset[str], excluded: Iterable[float]) -> str | None:
    """The numbers that fit all the nodes. `kinds` has "integer", "fraction" or both."""
    bounds = [(key, node[key]) for node in nodes for key in _BOUNDS if key in node]
    conditions = [_bounded(rules, key, Decimal(str(bound))) for key, bound in bounds]
    conditions += [f"~/{_signed(_equal, Decimal(str(each)))}/" for each in excluded]
    steps = [Fraction(str(node["multipleOf"])) for node in nodes if "multipleOf" in node]
    steps += [] if "fraction" in kinds else [Fraction(1)]
    if "integer" not in kinds:
        conditions.append(r"/-?[0-9]+\.[0-9]*[1-9][0-9]*/")
    if not steps:
        # Only one form of exponent can be compared with a bound, and two digits keep it within a float's range.
        form = f"({_WHOLE}{_FRACTION}|{_MANTISSA}[eE][+-]?[0-9]{{1,2}})"
        form = form if conditions else f"{_WHOLE}{_FRACTION}({_EXPONENT})?"
    else:
        step = Fraction(math.lcm(*(each.numerator for each in steps)), math.gcd(*(each.denominator for each in steps)))
        if not _has_multiple(step, bounds):
            return None
        places = next(count for count in range(400) if (step * 10**count).denominator == 1)
        form = _WHOLE + (rf"(\.[0-9]{{1,{places}}}0*)?" if places else r"(\.0+)?" if "fraction" in kinds else "")
        if step * 10**places != 1:
            if step * 10**places <= _GREATEST_DIVISOR and (multiples := _multiples(rules, step, bounds)):
                rules.exact &= not places and len(conditions) == len(bounds)
                return multiples
            rules.exact = False
    terminal = rules.terminal(" & ".join([f"/-?{form}/", *conditions]))
    if not conditions or (found := rules.matches_something(terminal)):
        return terminal
    rules.exact &= found is False
    return None if found is False else rules.terminal(f"/-?{form}/")


def _has_multiple(step: Fraction, bounds: Sequence[tuple[str, float]]) -> bool:
    least, most = -math.inf, math.inf
    for key, bound in bounds:
        times, strict = Fraction(str(bound)) / step, key.startswith("exclusive")
        if key.endswith("inimum"):
            least = max(least, math.floor(times) + 1 if strict else math.ceil(times))
        else:
            most = min(most, math.ceil(times) - 1 if strict else math.floor(times))
    return least <= most


def _multiples(rules: Rules, step: Fraction, bounds: Sequence[tuple[str, float]]) -> str | None:
    """Only llguidance's reader of schemas can say "divisible by"."""
    if step < 1e-9 or any(abs(bound) >= 2**53 for _, bound in bounds):
        return None
    schema = {
        "type": "integer" if step.denominator == 1 else "number",
        "allOf": [{"multipleOf": float(step)}, *({key: bound} for key, bound in bounds)],
        "x-guidance": {"whitespace_flexible": False},
    }
    lark = f"%json {json.dumps(schema)}"
    return rules.verbatim(f"@: {lark}") if probe(f"start: {lark}") else None


def _bounded(rules: Rules, key: str, bound: Decimal) -> str:
    equal, further = _signed(_equal, bound), _at_least(bound.copy_abs())
    sign = "-" if bound < 0 else ""
    outward = rules.terminal(f"/{sign}({further})/ | /{equal}/")  # from the bound, away from zero
    wants_outward, strict = key.endswith("inimum") == (bound >= 0), key.startswith("exclusive")
    if wants_outward == strict:
        outward = rules.terminal(f"{outward} & ~/{equal}/")
    return outward if wants_outward else f"~{outward}"


def _signed(unsigned: Callable[[Decimal], str], value: Decimal) -> str:
    return ("-" if value < 0 else "" if value else "-?") + f"({unsigned(value.copy_abs())})"


def _equal(value: Decimal) -> str:
    def plain(value: Decimal) -> str:
        whole, fraction = _digits(value)
        return whole + (rf"\.{fraction}0*" if fraction else r"(\.0+)?")

    mantissa, exponent = _scientific(value)
    return plain(value) + (f"|{plain(mantissa)}{_exponents([exponent])}" if value and abs(exponent) < 100 else "")


def _at_least(value: Decimal) -> str:
    """Among the unsigned numbers, in either form."""
    if not value:
        return "[0-9].*"
    mantissa, exponent = _scientific(value)
    options = [_plain_at_least(value)]
    if abs(exponent) < 100:
        options.append(f"({_plain_at_least(mantissa)}){_exponents([exponent])}")
    if greater := range(max(exponent + 1, -99), 100):
        options.append(_MANTISSA + _exponents(greater))
    return "|".join(options)


def _plain_at_least(value: Decimal) -> str:
    whole, fraction = _digits(value)
    head = whole if fraction else whole.rstrip("0")
    greater = [f"{prefix}[0-9]{{{len(whole) - length}}}" for prefix, length in _greater_prefixes(head)]
    greater.append(f"[1-9][0-9]{{{len(whole)},}}")
    if not fraction:
        return f"({'|'.join(greater)}|{head}[0-9]{{{len(whole) - len(head)}}}){_FRACTION}"
    digits = fraction.lstrip("0")
    zeros = len(fraction) - len(digits)
    rest = f"0{{{zeros}}}({'|'.join([digits, *(prefix for prefix, _ in _greater_prefixes(digits))])})"
    rest += f"|0{{0,{zeros - 1}}}[1-9]" if zeros else ""
    return rf"({'|'.join(greater)}){_FRACTION}|{whole}\.({rest})[0-9]*"


def _greater_prefixes(digits: str) -> list[tuple[str, int]]:
    return [(f"{digits[:at]}[{int(digit) + 1}-9]", at + 1) for at, digit in enumerate(digits) if digit != "9"]


def _exponents(values: Iterable[int]) -> str:
    last_digits: dict[str, str] = {}
    for value in values:
        tens, unit = divmod(abs(value), 10)
        for sign in ["-"] * (value <= 0) + [r"\+?"] * (value >= 0):
            prefix = sign + (str(tens) if tens else "0?")
            last_digits[prefix] = last_digits.get(prefix, "") + str(unit)
    options = (prefix + ("[0-9]" if len(units) == 10 else f"[{units}]") for prefix, units in last_digits.items())
    return f"[eE]({'|'.join(options)})"


def _digits(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value:f}".partition(".")
    return whole, fraction.rstrip("0")


def _scientific(value: Decimal) -> tuple[Decimal, int]:
    digits = value.as_tuple().digits
    return Decimal((0, digits, 1 - len(digits))), value.adjusted()
