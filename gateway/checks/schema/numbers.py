"""The forms of integers and numbers. The backend bounds only integers."""

import math
from fractions import Fraction
from functools import reduce

from gateway.checks.schema.branches import KEYWORDS, Branch, Expander
from gateway.checks.schema.shapes import Conflict, Scalar, Schema, Values

MAX_LISTED = 256
_WIDEST = 10**15 - 1  # From a longer minimum, the converter makes a repetition that hangs the backend.
_UNREACHABLE = 10**16  # Its integers have at most 16 digits.

Exact = int | Fraction  # Divide these with // only: int / int is a float.
Bound = tuple[Exact, bool]  # The value, and whether it is itself excluded.


def number_form(expander: Expander, branch: Branch, integer: bool) -> Scalar | Values:
    low, high = _bound(expander, branch, "minimum", 1), _bound(expander, branch, "maximum", -1)
    steps = [_exact(step) for step in expander.values(branch, "multipleOf")] + [1] * integer
    if low and high and (low[0] > high[0] or (low[0] == high[0] and (low[1] or high[1]))):
        raise Conflict("the minimum leaves no room below the maximum")
    if not steps:
        if low and high and low[0] == high[0]:
            return Values([_plain(low[0])])
        expander.relax(branch, *KEYWORDS["number"])
        return Scalar({"type": "number"}, _sample(low, high, None) if low or high else None)

    step = reduce(_common_multiple, steps)
    first, last = _multiples(low, high, step)
    if first is not None and last is not None:
        if first > last:
            raise Conflict("no integer or multiple lies between the minimum and the maximum")
        if last - first < MAX_LISTED and (step != 1 or max(-first, last) > _WIDEST):
            return Values([_plain(step * count) for count in range(first, last + 1)])
    if step.denominator != 1:
        expander.relax(branch, *KEYWORDS["number"])
        return Scalar({"type": "number"}, _sample(low, high, step))

    least, most = (None if count is None else int(count * step) for count in (first, last))
    if step != 1:
        expander.relax(branch, "multipleOf")
    if least is not None and abs(least) > _WIDEST and least > -_UNREACHABLE:
        expander.relax(branch, "minimum", "exclusiveMinimum")
    if most is not None and abs(most) > _WIDEST and most < _UNREACHABLE:
        expander.relax(branch, "maximum", "exclusiveMaximum")
    beyond = (least or 0) > _WIDEST or (most or 0) < -_WIDEST
    return Scalar(_integers(least, most), _sample(low, high, step) if step != 1 or beyond else None, 16)


def _common_multiple(one: Exact, other: Exact) -> Fraction:
    return Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))


def _integers(least: int | None, most: int | None) -> Schema:
    least = None if least is None or least < -_WIDEST else min(least, _WIDEST)
    most = None if most is None or most > _WIDEST else max(most, -_WIDEST)
    if least is None and most is not None and most < 0:
        least = -_WIDEST  # Alone, a negative maximum compiles to numbers with leading zeros.
    if most is None and least is not None and least > 99:
        # Alone, a longer minimum compiles rightly only if its digits are all nines: 100 admits 10.
        nines = 10 ** len(str(least)) - 1
        tail = {"type": "integer", "minimum": nines}
        shown = {"type": "integer", "minimum": least}  # For a tool's prompt: the converter reads only anyOf.
        if least < nines:
            return shown | {"anyOf": [_integers(least, nines - 1), tail]}
    bounds = {"minimum": least, "maximum": most}
    return {"type": "integer"} | {name: bound for name, bound in bounds.items() if bound is not None}


def _bound(expander: Expander, branch: Branch, keyword: str, sign: int) -> Bound | None:
    exclusive = f"exclusive{keyword.title()}"
    bounds = [
        (_exact(p.value[keyword]), p.value.get(exclusive) is True) for p in expander.find(branch, keyword)
    ]
    bounds += [(_exact(v), True) for v in expander.values(branch, exclusive) if not isinstance(v, bool)]
    return max(bounds, key=lambda bound: (sign * bound[0], bound[1]), default=None)


def _multiples(low: Bound | None, high: Bound | None, step: Exact) -> tuple[int | None, int | None]:
    """The first and last count of steps within the bounds."""
    first = last = None
    if low:
        first = low[0] // step + 1 if low[1] else -(-low[0] // step)
    if high:
        last = -(-high[0] // step) - 1 if high[1] else high[0] // step
    return first, last


def _sample(low: Bound | None, high: Bound | None, step: Exact | None) -> Schema:
    """Values that surely obey: the integers in a wide range, or else an even grid."""
    if step is None:
        first, last = _multiples(low, high, 1)
        wide = first is None or last is None or last - first >= MAX_LISTED
        if wide and (first or 0) <= _WIDEST and (last or 0) >= -_WIDEST:
            return _integers(first, last)
        step = Fraction(1)
        while low and high and (high[0] - low[0]) * 10 < MAX_LISTED * step:
            step /= 10
    first, last = _multiples(low, high, step)
    if first is None:
        first = 0 if last is None else min(0, last - MAX_LISTED + 1)
    if last is None:
        last = first + MAX_LISTED - 1
    counts = range(first, last + 1, (last - first) // MAX_LISTED + 1)
    return {"enum": [_plain(step * count) for count in counts]}


def _exact(number: float) -> Exact:
    """The decimal that the user wrote, not the nearest binary fraction."""
    return number if isinstance(number, int) else Fraction(repr(number))


def _plain(number: Exact) -> float:
    return int(number) if number.denominator == 1 or not -(2**53) <= number <= 2**53 else float(number)
