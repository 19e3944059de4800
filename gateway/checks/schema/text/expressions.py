"""Regular expressions as trees, built through functions that keep them simple."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from gateway.checks import charsets
from gateway.checks.charsets import Charset
from gateway.checks.regex import TooComplex


@dataclass(frozen=True)
class Measured:
    """The base of a pattern's nodes: the lengths that one can match, and its `size` in nodes."""

    shortest: int
    longest: float
    size: int
    digest: int  # Stands in for the contents in a hash, which would otherwise walk the whole tree.

    @property
    def fixed(self) -> bool:
        return self.shortest == self.longest


@dataclass(frozen=True)
class CharClass(Measured):
    members: Charset = field(hash=False)


@dataclass(frozen=True)
class Anchor(Measured):
    mark: str


@dataclass(frozen=True)
class Sequence(Measured):
    items: tuple["Node", ...] = field(hash=False)


@dataclass(frozen=True)
class Alternation(Measured):
    items: tuple["Node", ...] = field(hash=False)


@dataclass(frozen=True)
class Repeat(Measured):
    item: "Node" = field(hash=False)
    least: int
    most: float


Node = CharClass | Anchor | Sequence | Alternation | Repeat

EMPTY = Sequence(0, 0, 1, 0, ())
NOTHING = Alternation(1, 0, 1, 0, ())
START = Anchor(0, 0, 1, 0, "^")
END = Anchor(0, 0, 1, 0, "$")


def chars(members: Charset) -> Node:
    if not members or (members[0][0] >= 0xD800 and members[-1][1] <= 0xDFFF):
        return NOTHING
    return CharClass(1, 1, 1, hash(members), members)


def literal(text: str) -> Node:
    return sequence(chars(((ord(character), ord(character)),)) for character in text)


def sequence(nodes: Iterable[Node]) -> Node:
    items: list[Node] = []
    for node in nodes:
        if node is NOTHING:
            return NOTHING
        items.extend(node.items if isinstance(node, Sequence) else [node])
    if len(items) < 2:
        return items[0] if items else EMPTY
    shortest, longest = sum(item.shortest for item in items), sum(item.longest for item in items)
    return Sequence(shortest, longest, 1 + sum(item.size for item in items), hash(tuple(items)), tuple(items))


def choice(nodes: Iterable[Node]) -> Node:
    flat = [item for node in nodes for item in (node.items if isinstance(node, Alternation) else [node])]
    items = [item for item in dict.fromkeys(flat) if item is not EMPTY]
    if items and len(items) < len(set(flat)):
        return repeat(choice(items), 0, 1)
    if len(items) < 2:
        return flat[0] if flat else NOTHING
    singles = [item for item in items if isinstance(item, CharClass)]
    if len(singles) == len(items):
        return chars(charsets.union(span for item in singles for span in item.members))
    shortest, longest = min(item.shortest for item in items), max(item.longest for item in items)
    size = 1 + sum(item.size for item in items)
    return Alternation(shortest, longest, size, hash(tuple(items)), tuple(items))


def repeat(item: Node, least: int, most: float) -> Node:
    if least > most:
        return NOTHING
    if most == 0 or item is EMPTY:
        return EMPTY
    if item is NOTHING:
        return NOTHING if least else EMPTY
    if least == most == 1:
        return item
    if isinstance(item, Repeat) and item.least <= 1:  # Then no count in between is skipped.
        return repeat(item.item, item.least * least, item.most * most)
    longest = item.longest * most if item.longest else 0
    if item.shortest * least > 2**53:
        raise TooComplex
    longest = inf if longest > 2**53 else longest
    return Repeat(item.shortest * least, longest, 1 + item.size, hash(item), item, least, most)


ANY_TEXT = repeat(chars(charsets.EVERYTHING), 0, inf)
