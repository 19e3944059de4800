"""llama.cpp's way of running a grammar: one stack for each way to read the text so far."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from gateway.checks.charsets import Charset
from gateway.checks.gbnf.automaton import Automaton
from gateway.checks.gbnf.model import Grammar

Stack = int  # an index into `Stacks.frames`, so that equal stacks are equal numbers
EMPTY: Stack = 0
_TOP_FRAMES = 4  # enough to tell one place in a grammar from another


class StackFrame(NamedTuple):
    position: int
    done: int  # rounds of the position's rule
    below: Stack


class Stacks:
    """Interns parse stacks, so that equal ones are equal numbers, and steps them as llama.cpp does."""

    def __init__(self, grammar: Grammar) -> None:
        self.automaton = Automaton(grammar)
        self.frames = [StackFrame(-1, 0, EMPTY)]
        self.tops: list[tuple[int, ...]] = [()]  # the positions in each stack's highest frames
        self._ids: dict[tuple[int, int, Stack], Stack] = {}

    def push(self, position: int, done: int, below: Stack) -> Stack:
        key = (position, done, below)
        stack = self._ids.setdefault(key, len(self.frames))
        if stack == len(self.frames):
            self.frames.append(StackFrame(*key))
            self.tops.append((position, *self.tops[below][: _TOP_FRAMES - 1]))
        return stack

    def skip(self, stack: Stack) -> Stack:
        """The stack once the item on top has matched."""
        position, done, below = self.frames[stack]
        return below if self.automaton.is_last(position, done) else self.push(position + 1, done, below)

    def enter(self, rule: int, below: Stack, done: int = 0) -> list[Stack]:
        stacks = [self.push(position, count, below) for position, count in self.automaton.rounds(rule, done)]
        return [*stacks, below] if done >= self.automaton.rules[rule].least else stacks

    def unfold(self, stack: Stack) -> list[Stack] | None:
        """What a stack turns into without matching text; None if it waits for text, or is empty."""
        if stack == EMPTY:
            return None
        position, done, below = self.frames[stack]
        step = self.automaton.steps[position]
        if step is None:
            return self.enter(self.automaton.owners[position], below, done + 1)
        return self.enter(step, self.skip(stack)) if isinstance(step, int) else None

    def walk(self, stack: Stack) -> Iterator[StackFrame]:
        while stack != EMPTY:
            yield self.frames[stack]
            stack = self.frames[stack].below


def partition(waiting: Iterable[tuple[Charset, Stack]]) -> Iterator[tuple[tuple[int, int], list[Stack]]]:
    """Each span of characters that the stacks treat alike, with the stacks that take it."""
    groups = defaultdict(list)
    for ranges, stack in waiting:
        groups[ranges].append(stack)
    members = list(groups.values())
    edges = defaultdict(list)
    for group, ranges in enumerate(groups):
        for low, high in ranges:
            edges[low].append(group)
            edges[high + 1].append(group)
    active: set[int] = set()
    for low, end in pairwise(sorted(edges)):
        for group in edges[low]:
            active ^= {group}
        if active:
            yield (low, end - 1), [stack for group in active for stack in members[group]]
