"""Durations, sizes and rates as people write them."""

import math
import re
from typing import Annotated, NamedTuple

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


Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, allow_inf_nan=False)]
Lifetime = Annotated[float, BeforeValidator(parse_lifetime)]
Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
RequestRate = Annotated[Rate, BeforeValidator(parse_rate)]
