"""Finds where a grammar makes llama.cpp follow too many readings of the text at once.

llama.cpp tries the whole vocabulary against every stack, so its time for a token grows with their number.
The stacks that open at one point are counted exactly. Those that pile up as text goes by are searched for,
within a budget, starting from each place where the next character leaves a choice open.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from gateway.checks.gbnf.model import MAX_CODE_POINT, Ranges, Ref, Token
from gateway.checks.gbnf.outline import Outline, Overlap
from gateway.checks.gbnf.stacks import EMPTY, Stack, Stacks, partition

MAX_STACKS = 2048  # about half a second for one token, with a vocabulary of 50,000
MAX_PATHS = 1_000_000  # readings of one token, which llama.cpp walks one by one

_BUDGET = 30_000  # stacks to look at; a large grammar gets more
_CONTEXT = 4  # frames that tell one place in the grammar from another
_RUNS = " -=*#/._~+\t\n"  # vocabularies hold long runs of these in one token
_LONGEST_RUN, _LONGEST_WORD = 64, 12
_TOKENS = MAX_CODE_POINT + 2  # in the search, token n is the character _TOKENS + n

_TOO_WIDE = f"over {MAX_STACKS} readings are open at once"
_TOO_MANY = f"its readings multiply as text is generated, to over {MAX_STACKS}"
_TOO_DEEP = f"one token can be read in over {MAX_PATHS:,} ways"


class Explosion(NamedTuple):
    rule: int
    problem: str


def find_explosion(outline: Outline) -> Explosion | None:
    if (rule := _too_wide(outline)) is not None:
        return Explosion(rule, _TOO_WIDE)
    return _Search(outline).run()


def _too_wide(outline: Outline) -> int | None:
    """Counts paths, not distinct stacks: older builds walk each path, as does every build's parser."""
    rules = outline.rules
    opens, empties = [0] * len(rules), [0] * len(rules)  # paths to a terminal, and paths that match nothing
    for index in outline.order:
        rule = rules[index]
        once_open = once_empty = 0
        for items in rule.alternatives:
            ways = 1
            for item in outline.leading(items):
                once_open += ways * (opens[item.rule] if type(item) is Ref else 1)
                ways = min(ways * empties[item.rule], MAX_STACKS + 1) if type(item) is Ref else 0
            once_empty += ways
        ways, done = 1, 0
        while ways and max(ways, opens[index] + empties[index]) <= MAX_STACKS:
            empties[index] += ways * (done >= rule.least)
            if done == rule.most:
                break
            opens[index] += ways * once_open
            ways, done = ways * once_empty, done + 1
        if max(ways, opens[index] + empties[index]) > MAX_STACKS:
            return index

    tails = defaultdict(list)  # for a rule, the callers that can end with it, and in how many ways
    for index in outline.reachable:
        for items in rules[index].alternatives:
            after, ways = 0, 1
            for item in reversed(items):
                if type(item) is not Ref:
                    after, ways = 1, 0
                    continue
                if ways:
                    tails[item.rule].append((index, ways))
                after, ways = opens[item.rule] + empties[item.rule] * after, ways * empties[item.rule]
                if after + ways > MAX_STACKS:
                    return index

    # Ways to end multiply from a rule to its caller, and without bound if it is its own caller.
    exits = [1] * len(rules)
    todo = list(tails)
    while todo:
        callee = todo.pop()
        for caller, ways in tails.get(callee, ()):
            if exits[callee] * ways > exits[caller]:
                exits[caller] = exits[callee] * ways
                if exits[caller] > MAX_STACKS:
                    return caller
                todo.append(caller)
    return None


class _Search:
    """Best first: the state with the most stacks on one terminal is the next to be fed a character."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.stacks = Stacks(outline.grammar)
        self.budget = _BUDGET + len(outline.grammar.text) // 4
        self.queue: list[tuple[int, int, int, frozenset[Stack]]] = []
        self.arrivals = count()
        self.places: dict[frozenset[tuple[int, ...]], tuple[int, int]] = {}  # visits, and the most stacks
        self.closures: dict[Stack, list[tuple[Ranges, Stack]]] = {}
        self.runs_tried: set[tuple[frozenset[int], int]] = set()

    def run(self) -> Explosion | None:
        for rule in self.outline.forks:
            self._offer(rule, frozenset(self.stacks.enter(rule, EMPTY)))
        for overlap in self.outline.overlaps:
            for stack in islice(self._points_of_doubt(overlap), 16):
                self._offer(overlap.rule, frozenset([stack]))
        self.budget += len(self.queue) * 8
        while self.queue and self.budget > 0:
            *_, rule, state = heapq.heappop(self.queue)
            if problem := self._feed(rule, state):
                return Explosion(rule, problem)
        return None

    def _points_of_doubt(self, overlap: Overlap) -> Iterator[Stack]:
        """Stacks at the optional tails of an item, where what follows the item could come instead."""
        outline, automaton = self.outline, self.stacks.automaton
        position = automaton.positions(overlap.rule)[overlap.alternative][overlap.index]
        todo, seen = [self.stacks.push(position, 0, EMPTY)], set()
        for call in islice(todo, 256):
            index = automaton.steps[self.stacks.frames[call].position]
            if not isinstance(index, int) or index in seen or not outline.goes_on[index] & overlap.mask:
                continue
            seen.add(index)
            rule, below = outline.rules[index], self.stacks.skip(call)
            last_round = max(rule.least - 1, 0)
            if index in outline.nullable:
                yield call
            elif rule.least != rule.most:
                yield self.stacks.push(automaton.positions(index)[0][-1], last_round, below)
            for items, positions in zip(rule.alternatives, automaton.positions(index), strict=True):
                for back, item in enumerate(outline.leading(items[::-1])):
                    if type(item) is Ref:
                        todo.append(self.stacks.push(positions[-2 - back], last_round, below))

    def _offer(self, rule: int, state: frozenset[Stack]) -> None:
        """Queues a state, unless its place in the grammar has been seen and is not growing fast."""
        frames = self.stacks.frames
        crowd = max(Counter(frames[stack].position for stack in state).values())
        place = frozenset(
            tuple(frame.position for frame in islice(self.stacks.walk(stack), _CONTEXT)) for stack in state
        )
        visits, most = self.places.get(place, (0, 0))
        # Linear growth, as from a dangling else, is harmless. It falls behind this bar within a few visits.
        if len(state) > most and len(state) * 8 >= visits * visits:
            self.places[place] = visits + 1, len(state)
            heapq.heappush(self.queue, (-crowd, next(self.arrivals), rule, state))

    def _feed(self, rule: int, state: frozenset[Stack]) -> str | None:
        waiting = {entry for stack in state for entry in self._closure(stack)}
        if len(waiting) > MAX_STACKS:
            return _TOO_MANY
        self.budget -= len(waiting)
        offered = set()
        for (low, high), takers in partition(waiting):
            self.budget -= len(takers) // 8
            if len(takers) == 1:  # whatever multiplies a lone stack later has a search of its own
                continue
            after = frozenset(takers)
            run = next((ord(char) for char in _RUNS if low <= ord(char) <= high), None)
            if after in offered and run is None:
                continue
            offered.add(after)
            reached = [entry for stack in takers for entry in self._closure(stack)]
            merges = len(set(reached)) < len(reached)
            if merges and self._run_explodes(takers, run or low, _LONGEST_RUN if run else _LONGEST_WORD):
                return _TOO_DEEP
            self._offer(rule, after)
        return None

    def _run_explodes(self, takers: list[Stack], code: int, length: int) -> bool:
        """Stacks that merge are few, but within one token llama.cpp does not merge them."""
        attempt = frozenset(self.stacks.frames[stack].position for stack in takers), code
        if attempt in self.runs_tried:
            return False
        self.runs_tried.add(attempt)
        paths = Counter(takers)
        for step in range(1, length):
            before, paths = paths, Counter()
            for stack, ways in before.items():
                for ranges, after in self._closure(stack):
                    if any(low <= code <= high for low, high in ranges):
                        paths[after] += ways
            self.budget -= len(paths)
            if paths.total() < before.total() * (1.4 if step > 2 else 1):  # not exponential
                return False
            if paths.total() > MAX_PATHS:
                return True
        return False

    def _closure(self, start: Stack) -> list[tuple[Ranges, Stack]]:
        """The terminals that a stack leads to, each with the stack that is left once it has matched."""
        if start not in self.closures:
            found, seen, todo = [], set(), [start]
            while todo and len(found) <= MAX_STACKS:
                stack = todo.pop()
                if stack in seen or stack == EMPTY:
                    continue
                seen.add(stack)
                if (unfolded := self.stacks.unfold(stack)) is not None:
                    todo += unfolded
                    continue
                position, done, below = self.stacks.frames[stack]
                step = self.stacks.automaton.steps[position]
                assert isinstance(step, tuple)
                ranges = _token_ranges(step) if isinstance(step, Token) else step
                found.append((ranges, self.stacks.push(position + 1, done, below)))
            self.closures[start] = found
        return self.closures[start]


def _token_ranges(terminal: Token) -> Ranges:
    assert isinstance(terminal.token, int), "names are resolved before the search"
    code = _TOKENS + terminal.token
    return ((0, code - 1), (code + 1, _TOKENS + 2**32)) if terminal.negated else ((code, code),)
