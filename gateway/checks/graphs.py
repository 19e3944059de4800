"""Searches that grammars and schemas share. None recurses, since the input decides how deep a graph is."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def breadth_first(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Each node that the starts lead to, once, and only as far as the caller reads."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for each in found:
        yield each
        for other in neighbours(each):
            if other not in seen:
                seen.add(other)
                found.append(other)


def completable(ways: Iterable[tuple[T, Iterable[T]]]) -> dict[T, None]:
    """The nodes that can be completed, in order. A way completes its node after all those that it needs."""
    found: dict[T, None] = {}
    waiting: dict[T, list[tuple[T, Iterator[T]]]] = defaultdict(list)
    todo = [(node, iter(needs)) for node, needs in ways]
    while todo:
        node, needs = todo.pop()
        for needed in needs:
            if needed not in found:
                waiting[needed].append((node, needs))
                break
        else:
            found[node] = None
            todo += waiting.pop(node, ())
    return found
