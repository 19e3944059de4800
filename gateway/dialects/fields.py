"""Reads fields of a request, with an error that names the field when it is wrong.

`within` is where the holder of the field is, such as `messages[2]`. It is empty for the body itself.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json

T = TypeVar("T")
_WORDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "an integer"}


def optional(holder: Json, key: str, kind: type[T], within: str = "") -> T | None:
    value = holder.get(key)
    if value is not None and type(value) is not kind:
        raise wrong(key, f"must be {_WORDS[kind]}", within)
    return value


def required(holder: Json, key: str, kind: type[T], within: str = "") -> T:
    if type(value := holder.get(key)) is not kind:
        raise wrong(key, "is required" if value is None else f"must be {_WORDS[kind]}", within)
    return value


def objects(holder: Json, key: str, within: str = "") -> list[Json]:
    """A list of objects, or an empty list if the field is absent."""
    items: list[Any] = optional(holder, key, list, within) or []
    for item in items:
        if type(item) is not dict:
            raise wrong(key, "must be a list of objects", within)
    return items


def placed(holder: Json, key: str, within: str = "") -> list[tuple[str, Json]]:
    """The same objects, each after its place in the request."""
    param = _param(key, within)
    return [(f"{param}[{at}]", each) for at, each in enumerate(objects(holder, key, within))]


def one_of(holder: Json, key: str, words: Sequence[str], within: str = "", default: str | None = None) -> str:
    if (value := default if holder.get(key) is None else holder[key]) not in words:
        raise wrong(key, f"must be {', '.join(words[:-1])} or {words[-1]}", within)
    return str(value)


def wrong(key: str, fault: str, within: str = "") -> GatewayError:
    return invalid(f"`{_param(key, within)}` {fault}", _param(key, within))


def check_most(count: int, most: int, what: str, param: str) -> None:
    if count > most:
        raise GatewayError(Code.REQUEST_TOO_LARGE, f"`{param}` may hold at most {most:,} {what}", param=param)


def _param(key: str, within: str) -> str:
    return f"{within}.{key}" if within else key
