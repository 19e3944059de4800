"""Reads fields of a request, with an error that names the field when a type is wrong."""

from typing import Any, TypeVar

from gateway.core.errors import invalid
from gateway.core.types import Json

T = TypeVar("T")
_WORDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "an integer"}


def optional(holder: Json, key: str, kind: type[T], param: str | None = None) -> T | None:
    value = holder.get(key)
    if value is not None and type(value) is not kind:
        raise invalid(f"`{param or key}` must be {_WORDS[kind]}", param or key)
    return value


def required(holder: Json, key: str, kind: type[T], param: str | None = None) -> T:
    value = optional(holder, key, kind, param)
    if value is None:
        raise invalid(f"`{param or key}` is required", param or key)
    return value


def objects(holder: Json, key: str, param: str | None = None) -> list[Json]:
    """A list of objects, or an empty list if the field is absent."""
    items: list[Any] = optional(holder, key, list, param) or []
    for item in items:
        if type(item) is not dict:
            raise invalid(f"`{param or key}` must be a list of objects", param or key)
    return items
