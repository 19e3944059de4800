"""Edited copies of a JSON body. A body is never changed in place, so the copies share what they keep."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from gateway.core.types import Json

JsonPath = tuple[str | int, ...]
Container = TypeVar("Container", Json, list[Any])


def without(body: Json, *keys: str) -> Json:
    if body.keys().isdisjoint(keys):
        return body
    return {key: value for key, value in body.items() if key not in keys}


def without_nulls(body: Json) -> Json:
    return {key: value for key, value in body.items() if value is not None}


def replaced(container: Container, values: Mapping[JsonPath, Any]) -> Container:
    """A copy with each of `values` at its path."""
    copy: Any = container.copy()
    deeper: defaultdict[str | int, dict[JsonPath, Any]] = defaultdict(dict)
    for path, value in values.items():
        if len(path) == 1:
            copy[path[0]] = value
        else:
            deeper[path[0]][path[1:]] = value
    for key, inner in deeper.items():
        copy[key] = replaced(copy[key], inner)
    return copy  # type: ignore[no-any-return]
