"""Follows a few crowded states far into the text, for readings that multiply too slowly to show nearby.

A search that looks at every state spends its budget on the first dozen characters. Stacks that double with
each level of nesting may need a hundred to become a danger, and an answer is longer than that.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable

from gateway.checks.charsets import Charset
from gateway.checks.gbnf.stacks import Stack, Stacks, partition
from gateway.checks.gbnf.width import MAX_STACKS

_BEAM = 6  # states that are followed
_LENGTH = 100  # characters
_PATIENCE = 24  # characters without a wider state
_BUDGET = 600_000  # stacks to look at
_MAX_PILE = 128  # stacks on one terminal; nothing bounds them if they come from recursion

Closure = Callable[[Stack], list[tuple[Charset, Stack]]]


def keeps_growing(states: list[frozenset[Stack]], stacks: Stacks, closure: Closure, *, suspect: bool) -> bool:
    """`closure` gives the terminals that a stack waits for, each with the stack that it leaves.

    States are `suspect` if the search has run out of budget on them, which linear growth does not cause.
    """
    budget, stale = _BUDGET, 0
    records: list[int] = []  # the greatest width so far, after each character
    luck = random.Random(0)  # the way to a wider state often leads through a narrower one
    for _ in range(_LENGTH):
        candidates = []
        for state in states:
            waiting: set[tuple[Charset, Stack]] = set()
            for terminals in map(closure, state):
                waiting.update(terminals)
                budget -= 1 + len(terminals)
                if len(waiting) > MAX_STACKS:
                    return True
            candidates.append(waiting)
            if budget < 0:
                break
        beam = heapq.nlargest(_BEAM, candidates, key=lambda waiting: len(waiting) * luck.uniform(0.5, 1))
        if not beam:
            break
        widest = max(candidates, key=len)
        records.append(max([len(widest), *records[-1:]]))
        stale = stale + 1 if len(widest) <= max(records[-2:-1], default=0) else 0
        if not stale and (suspect or _accelerates(records)) and _is_piled_up(widest, stacks):
            return True
        if stale > _PATIENCE or budget < 0:
            break
        states = list(dict.fromkeys(frozenset(takers) for each in beam for _, takers in partition(each)))
    return False


def _accelerates(widths: list[int]) -> bool:
    """Linear growth, as from a dangling else, is harmless."""
    middle = widths[len(widths) // 2]
    return len(widths) > 8 and widths[-1] - middle > 1.5 * (middle - widths[0])


def _is_piled_up(waiting: set[tuple[Charset, Stack]], stacks: Stacks) -> bool:
    piles = defaultdict(list)
    for _, stack in waiting:
        piles[stacks.frames[stack].position].append(stack)
    pile = max(piles.values(), key=len)
    return len(pile) > _MAX_PILE and sum(_recurses(stack, stacks) for stack in pile) > _MAX_PILE


def _recurses(stack: Stack, stacks: Stacks) -> bool:
    positions = [frame.position for frame in stacks.walk(stack)]
    return len(set(positions)) < len(positions)
