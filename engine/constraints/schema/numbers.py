"""The terminals of JSON numbers.

llguidance's own ranges refuse some spellings of a number that is in range, such as 0.10 and 1e-5. A model that has
begun one would be forced to write another number.
"""

import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction

from engine.constraints.schema.document import Node
from engine.constraints.schema.rules import Rules, probe

_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_EXPONENT = r"[eE](-[0-9]+|\+?([0-2]?[0-9]{1,2}|30[0-8]))"  # a float holds no more
_MANTISSA = "[1-9]" + _FRACTION
_GREATEST_DIVISOR = 10_000  # llguidance keeps a state for each remainder, and its limits do not count them
_MOST_STEPS = 8  # the common multiple of hundreds takes seconds, with the GIL held
_MOST_PLACES = 400  # more than any float has after its point
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def number(rules: Rules, nodes: Sequence[Node], kinds: frozenset[str], excluded: Iterable[float]) -> str | None:
    """The numbers that fit all the nodes. `kinds` has "integer", "fraction" or both."""
    bounds = [(key, node[key]) for node in nodes for key in _BOUNDS if key in node]
    steps = [Fraction(str(node["multipleOf"])) for node in nodes if "multipleOf" in node]
    rules.exact &= len(steps) <= _MOST_STEPS
    del steps[_MOST_STEPS:]
    steps += [] if "fraction" in kinds else [Fraction(1)]
    step = Fraction(math.lcm(*(each.numerator for each in steps)), math.gcd(*(each.denominator for each in steps)) or 1)
    if not _has_multiple(step if steps else Fraction(1, 10**_MOST_PLACES), bounds):
        return None
    holes = [f"~/{_equal(Decimal(str(each)), not steps)}/" for each in excluded]
    if "integer" not in kinds:
        holes.append(r"/-?[0-9]+\.[0-9]*[1-9][0-9]*/")
    if steps:
        places = next(count for count in range(_MOST_PLACES) if (step * 10**count).denominator == 1)
        form = _WHOLE + (rf"(\.[0-9]{{1,{places}}}0*)?" if places else r"(\.0+)?" if "fraction" in kinds else "")
        if (divisor := step * 10**places) != 1:
            if divisor <= _GREATEST_DIVISOR and (multiples := _multiples(rules, step, bounds)):
                rules.exact &= not places and not holes
                return multiples
            rules.exact = False
    elif bounds or holes:
        # Only one form of exponent can be compared with a bound.
        form = f"({_WHOLE}{_FRACTION}|{_MANTISSA}[eE][+-]?[0-9]{{1,2}})"
    else:
        form = f"{_WHOLE}{_FRACTION}({_EXPONENT})?"
    conditions = [_bounded(rules, key, Decimal(str(bound)), not steps) for key, bound in bounds]
    in_range = rules.terminal(" & ".join([f"/-?{form}/", *conditions]))
    terminal = rules.terminal(" & ".join([in_range, *holes]))
    if not holes or (found := rules.matches_something(terminal)):
        return terminal
    rules.exact &= found is False
    return None if found is False else in_range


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


def _bounded(rules: Rules, key: str, bound: Decimal, exponents: bool) -> str:
    equal, further = _equal(bound, exponents), _at_least(bound.copy_abs(), exponents)
    outward = f"/{'-' * (bound < 0)}({further})/"  # the bound, and all that is further from zero on its side
    outward = rules.terminal(outward if bound else f"{outward} | /{equal}/")
    wants_outward, strict = key.endswith("inimum") == (bound >= 0), key.startswith("exclusive")
    if wants_outward == strict:
        outward = rules.terminal(f"{outward} & ~/{equal}/")
    return outward if wants_outward else f"~{outward}"


def _equal(value: Decimal, exponents: bool) -> str:
    def plain(value: Decimal) -> str:
        whole, fraction = _digits(value)
        return whole + (rf"\.{fraction}0*" if fraction else r"(\.0+)?")

    options, (mantissa, exponent) = [plain(value.copy_abs())], _scientific(value)
    if exponents and value and abs(exponent) < 100:
        options.append(plain(mantissa) + _exponents([exponent]))
    return ("-" if value < 0 else "" if value else "-?") + f"({'|'.join(options)})"


def _at_least(value: Decimal, exponents: bool) -> str:
    """Among the numbers without a sign."""
    if not value:
        return "[0-9].*"
    options, (mantissa, exponent) = [_plain_at_least(value)], _scientific(value)
    if exponents and abs(exponent) < 100:
        options.append(f"({_plain_at_least(mantissa)}){_exponents([exponent])}")
    if exponents and (greater := range(max(exponent + 1, -99), 100)):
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
