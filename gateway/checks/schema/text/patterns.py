"""Turns a pattern's tree into one that describes the whole string and that the backend can step through."""

from dataclasses import dataclass
from itertools import pairwise
from math import inf

from gateway.checks import charsets
from gateway.checks.charsets import Charset
from gateway.checks.regex import TooComplex
from gateway.checks.schema.limits import MAX_REPEAT
from gateway.checks.schema.text import expressions as ex
from gateway.checks.schema.text.expressions import Alternation, Anchor, CharClass, Node, Repeat, Sequence

MAX_SIZE = 20_000
MAX_STACKS = 400  # The backend walks the vocabulary once for each way of reading the text so far.


def whole(tree: Node) -> Node:
    """A pattern matches anywhere in a string, so an end without an anchor takes any text."""
    return _pad(_pad(tree, ex.START, ex.ANY_TEXT), ex.END, ex.ANY_TEXT)


def _pad(node: Node, anchor: Anchor, padding: Node) -> Node:
    step = 1 if anchor is ex.START else -1
    if node is anchor:
        return ex.EMPTY
    if isinstance(node, Alternation) and _has(node, anchor):
        return ex.choice(_pad(item, anchor, padding) for item in node.items)
    items = node.items[::step] if isinstance(node, Sequence) and node.items else (node,)
    outer, rest = items[0], items[1:]
    if outer is anchor:
        rest = tuple(item for item in rest if item is not anchor)
        return _pad(ex.sequence(rest[::step]), anchor, ex.EMPTY)
    if isinstance(outer, Alternation) and _has(outer, anchor):
        return ex.sequence((_pad(outer, anchor, padding), *rest)[::step])
    if isinstance(outer, Repeat) and padding is ex.ANY_TEXT and not _has(outer, anchor):
        # The padding covers all further rounds, and would only compete with them.
        outer = ex.repeat(outer.item, outer.least, outer.least)
    return ex.sequence((padding, outer, *rest)[::step])


def _has(node: Node, anchor: Anchor) -> bool:
    if isinstance(node, Sequence | Alternation):
        return any(_has(item, anchor) for item in node.items)
    return _has(node.item, anchor) if isinstance(node, Repeat) else node is anchor


@dataclass
class Sanitizer:
    """Removes what hangs the backend or makes it drop the grammar. `exact` falls if the tree got wider."""

    exact: bool = True

    def tame(self, node: Node) -> Node:
        match node:
            case Anchor():
                self.exact = False
                return ex.EMPTY
            case Sequence():
                return ex.sequence(map(self.tame, node.items))
            case Alternation():
                return ex.choice(map(self.tame, node.items))
            case Repeat():
                return self._repeat(self.tame(node.item), node.least, node.most)
        return node

    def _repeat(self, item: Node, least: int, most: float) -> Node:
        if item.shortest == 0:  # Repeating what may be empty is left recursion in a grammar.
            item, least = (_star_body(item) if most == inf else _nonempty(item)), 0
        node = ex.repeat(item, least, most)
        if not isinstance(node, Repeat) or (node.least if node.most == inf else node.most) <= MAX_REPEAT:
            return node
        self.exact = False
        return ex.repeat(node.item, min(node.least, MAX_REPEAT), inf)


def _star_body(node: Node) -> Node:
    """A body that is never empty and has the same star: (a?b*)* is (a|b)*."""
    if node.shortest:
        return node
    if isinstance(node, Sequence | Alternation):
        return ex.choice(map(_star_body, node.items))
    return _star_body(node.item) if isinstance(node, Repeat) else ex.NOTHING


def _nonempty(node: Node) -> Node:
    if node.shortest:
        return node
    if node.size > 200:
        raise TooComplex
    match node:
        case Alternation():
            return ex.choice(map(_nonempty, node.items))
        case Sequence():
            items = node.items
            return ex.choice(ex.sequence([_nonempty(item), *items[i + 1 :]]) for i, item in enumerate(items))
        case Repeat():
            return ex.repeat(node.item, 1, node.most)
    return ex.NOTHING


def stacks(node: Node) -> int:
    """An upper bound on the parse stacks that the backend holds at once for a tamed tree."""
    if node.size > MAX_SIZE or (count := _stacks(node, (), staggered=False)) > MAX_STACKS:
        raise TooComplex
    return count


def _stacks(node: Node, follow: Charset, staggered: bool) -> int:
    """`staggered` says that the node may be entered again while an earlier entry is still alive."""
    match node:
        case Alternation():
            return sum(_stacks(item, follow, staggered) for item in node.items)
        case Repeat():
            inner = charsets.union(_first(node.item) + follow) if node.most > 1 else follow
            staggered |= node.most > 1 and not _ends_once(node.item, inner)
            copies = node.least + 1 if node.most == inf else int(node.most)
            return _stacks(node.item, inner, staggered) * (copies if staggered else 1)
        case Sequence():
            widest = alive = 0
            for item, after in zip(node.items, _follows(node, follow), strict=True):
                alive += _stacks(item, after, staggered)
                widest = max(widest, alive)
                staggered |= not _ends_once(item, after)
                if item.fixed and not staggered:
                    alive = 0
            return widest
    return 1


def _ends_once(node: Node, follow: Charset) -> bool:
    """Whether the next character always tells if the node is over."""
    if node.fixed:
        return True
    match node:
        case Alternation():
            firsts = [_first(item) for item in node.items] + ([] if node.shortest else [follow])
            spans = sorted(span for first in firsts for span in first)
            apart = all(one[1] < other[0] for one, other in pairwise(spans))
            return apart and all(_ends_once(item, follow) for item in node.items)
        case Repeat():
            first = _first(node.item)
            told = node.least == node.most or charsets.minus(first, follow) == first
            return told and _ends_once(node.item, charsets.union(first + follow) if node.most > 1 else follow)
        case Sequence():
            return all(map(_ends_once, node.items, _follows(node, follow)))
    return True


def _follows(node: Sequence, follow: Charset) -> list[Charset]:
    follows = []
    for item in reversed(node.items):
        follows.append(follow)
        follow = _first(item) if item.shortest else charsets.union(_first(item) + follow)
    return follows[::-1]


def _first(node: Node) -> Charset:
    if isinstance(node, CharClass):
        return node.members
    if isinstance(node, Repeat):
        return _first(node.item)
    spans: list[tuple[int, int]] = []
    if isinstance(node, Sequence | Alternation):
        for item in node.items:
            spans += _first(item)
            if item.shortest and isinstance(node, Sequence):
                break
    return charsets.union(spans)
