"""Durations, sizes and rates as people write them."""

import math
import re
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field

_LONGEST = 64  # characters, so that no number overflows a float
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(rf"{_NUMBER}\s*(ns|us|µs|ms|s|m|h|d)\s*")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}


def parse_duration(value: object) -> float:
    """Seconds, from a number or from text such as `90s` or `1h30m`. May be negative."""
    if isinstance(value, float) and not math.isnan(value):
        return value
    if isinstance(value, int | str) and len(text := str(value).strip().lower()) < _LONGEST:
        sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
        if re.fullmatch(_NUMBER, text):
            return sign * float(text)
        if text and not _PART.sub("", text):
            return sign * sum(float(count) * _SECONDS[unit] for count, unit in _PART.findall(text))
    raise ValueError("write a duration as seconds, or like 90s, 5m or 1h30m")


def parse_lifetime(value: object) -> float:
    """A duration in which anything negative means for ever."""
    seconds = parse_duration(value)
    return math.inf if seconds < 0 else seconds


def parse_size(value: object) -> int:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in _BYTES or len(match[1]) >= _LONGEST:
        raise ValueError("write a size as bytes, or like 512KiB, 64MiB or 8GiB")
    return int(float(match[1]) * _BYTES[match[2]])


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


class Rate(NamedTuple):
    requests: int
    seconds: float


def parse_rate(value: object) -> Rate:
    match = re.fullmatch(r"([1-9]\d*)\s*/\s*(s|m|h|d)(ec|econd|in|inute|our|ay)?", str(value).strip().lower())
    if not match:
        raise ValueError("write a rate as requests per unit, like 10/s, 60/m or 1000/h")
    return Rate(int(match[1]), _SECONDS[match[2]])


Period = Literal["minute", "hour", "day", "month"]
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


class Budget(NamedTuple):
    tokens: int
    period: Period


def parse_budget(value: object) -> Budget:
    """A period may be shortened for as long as it is the only one that begins so: `m` is two."""
    match = re.fullmatch(rf"{_NUMBER}\s*([kmb]?)\s*/\s*([a-z]+)", str(value).strip().lower().replace("_", ""))
    if match and len(match[1]) < 16 and (match[2] or match[1].isdigit()):  # 2.000 is not two
        periods = [each for each in get_args(Period) if each.startswith(match[3])]
        if len(periods) == 1 and (tokens := round(float(match[1]) * _MULTIPLES[match[2]])):
            return Budget(tokens, periods[0])
    raise ValueError("write a budget as tokens per minute, hour, day or month, like 2000000/day or 2M/day")


Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, allow_inf_nan=False)]
Lifetime = Annotated[float, BeforeValidator(parse_lifetime)]
Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
TokenBudget = Annotated[Budget, BeforeValidator(parse_budget)]
RequestRate = Annotated[Rate, BeforeValidator(parse_rate)]
