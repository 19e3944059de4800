"""How deep a JSON value is, and how long llama-server takes to read its objects."""

import gc
from typing import Any, NamedTuple

FEW_KEYS = 256  # so few cost a bounded amount for each byte of the body
KEY_CHARACTERS = 32  # comparing this many costs about as much as one more step of the search


class Extent(NamedTuple):
    depth: int
    comparisons: int  # it looks for each key of an object among all the keys before


def outline(value: Any) -> Extent:
    """A level at a time, so that no loop over a million values runs in Python."""
    depth, comparisons, level = 0, 0, [value]
    while level:
        objects = list(filter(dict.__instancecheck__, level))
        if max(map(len, objects), default=0) > FEW_KEYS:
            comparisons += sum(_comparisons(each) for each in objects if len(each) > FEW_KEYS)
        depth, level = depth + 1, gc.get_referents(*level)
    return Extent(depth, comparisons)


def _comparisons(keys: dict[str, Any]) -> int:
    return len(keys) * max(len(keys), sum(map(len, keys)) // KEY_CHARACTERS) // 2
