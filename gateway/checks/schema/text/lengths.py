"""Folds minLength and maxLength into a pattern, since the backend reads only one or the other."""

from dataclasses import dataclass
from math import inf

from gateway.checks.regex import TooComplex
from gateway.checks.schema.text import expressions as ex
from gateway.checks.schema.text.expressions import Alternation, Node, Repeat, Sequence

MAX_CASES = 200


def fit(node: Node, least: int, most: float) -> Node:
    """Exactly the matches with a length in the bounds. Raises TooComplex if that takes too many cases."""
    return _Fitter().fit(node, least, most)


@dataclass
class _Fitter:
    cases: int = 0

    def fit(self, node: Node, least: int, most: float) -> Node:
        if node.shortest > most or node.longest < least:
            return ex.NOTHING
        if least <= node.shortest and node.longest <= most:
            return node
        self.cases += 1 + node.size // 20
        if self.cases > MAX_CASES:
            raise TooComplex
        match node:
            case Alternation():
                return ex.choice([self.fit(item, least, most) for item in node.items])
            case Repeat(item=item) if item.fixed:
                top = inf if most == inf else most // item.shortest
                return ex.repeat(item, max(node.least, -(-least // item.shortest)), min(node.most, top))
            case Repeat(item=item):
                rest = ex.repeat(item, max(node.least - 1, 0), node.most - 1)
                none = [ex.EMPTY] if node.least == 0 and least <= 0 else []
                return ex.choice([*none, self.split(item, rest, least, most)])
            case Sequence(items=items):
                cut = next(i for i, item in enumerate(items) if not item.fixed) or 1
                return self.split(ex.sequence(items[:cut]), ex.sequence(items[cut:]), least, most)
        return node

    def split(self, head: Node, tail: Node, least: int, most: float) -> Node:
        if tail.fixed:
            return ex.sequence([self.fit(head, least - tail.shortest, most - tail.shortest), tail])
        # With no upper bound, every head from some length on needs no help from the tail.
        enough = max(least - tail.shortest, head.shortest)
        last = min(head.longest, enough - 1 if most == inf else most - tail.shortest)
        if last - head.shortest > MAX_CASES:
            raise TooComplex
        cases = [
            ex.sequence([self.fit(head, length, length), self.fit(tail, least - length, most - length)])
            for length in range(head.shortest, int(last) + 1)
        ]
        if most == inf:
            cases.append(ex.sequence([self.fit(head, enough, inf), tail]))
        return ex.choice(cases)


def squeeze(node: Node, least: int, most: float) -> Node:
    """Some of the matches with a length in the bounds: the room is shared evenly among the parts."""
    if node.shortest > most or node.longest < least:
        return ex.NOTHING
    if least <= node.shortest and node.longest <= most:
        return node
    most = min(most, max(least, node.shortest) + 1000)
    match node:
        case Alternation():
            return ex.choice(squeeze(item, least, most) for item in node.items)
        case Repeat(item=item) if item.fixed:
            return fit(node, least, most)
        case Repeat(item=item):
            needed = max(
                node.least, int(least > 0), 0 if item.longest == inf else -(-least // int(item.longest))
            )
            rounds = int(min(node.most, max(needed, 1, (most // item.shortest) ** 0.5 // 2)))
            each = squeeze(item, -(-least // needed) if needed else 0, most // rounds)
            return ex.repeat(each, needed, rounds)
        case Sequence():
            lows = _share(node.items, [item.shortest for item in node.items], least)
            return ex.sequence(map(squeeze, node.items, lows, _share(node.items, lows, int(most))))
    return node


def _share(items: tuple[Node, ...], lengths: list[int], total: int) -> list[int]:
    shares, room = list(lengths), max(total - sum(lengths), 0)
    order = sorted(range(len(items)), key=lambda i: items[i].longest - lengths[i])
    for served, i in enumerate(order):
        extra = int(min(items[i].longest - lengths[i], room // (len(order) - served)))
        shares[i] += extra
        room -= extra
    return shares
