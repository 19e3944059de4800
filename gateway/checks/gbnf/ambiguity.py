"""Finds where a grammar makes llama.cpp follow too many readings of the text at once.

llama.cpp tries the whole vocabulary against every stack, so its time for a token grows with their number.
The stacks that open at one point are counted exactly. Those that pile up as text goes by are searched for,
within a budget, starting from each place where the next character leaves a choice open.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from gateway.checks.charsets import LAST, Charset, contains
from gateway.checks.gbnf.growth import keeps_growing
from gateway.checks.gbnf.model import Ref, Token
from gateway.checks.gbnf.outline import Outline, Overlap
from gateway.checks.gbnf.stacks import EMPTY, Stack, Stacks, partition
from gateway.checks.gbnf.width import MAX_STACKS, too_wide

MAX_PATHS = 1_000_000  # readings of one token, which llama.cpp walks one by one

_BUDGET = 30_000  # stacks to look at; a large grammar gets more
_GROWTH_BUDGET = 200_000  # and on top, for states that are more crowded than any before
_FOLLOWED = 16  # the most crowded states, which are then followed further
_RUNS = " -=*#/._~+\t\n"  # vocabularies hold long runs of these in one token
_LONGEST_RUN, _LONGEST_WORD = 64, 12
_TOKENS = LAST + 2  # in the search, token n is the character _TOKENS + n

_TOO_WIDE = f"over {MAX_STACKS} readings are open at once"
_TOO_MANY = "its readings multiply as text is generated, past what it can follow"
_TOO_DEEP = f"one token can be read in over {MAX_PATHS:,} ways"

_Entry = tuple[int, int, int, frozenset[Stack]]  # minus the crowd, the order of arrival, a rule, a state


class Explosion(NamedTuple):
    """A rule at which llama.cpp's parse stacks would multiply."""

    rule: int
    problem: str


def find_explosion(outline: Outline, *, excuse_prose: bool = False) -> Explosion | None:
    """`excuse_prose` passes free text that splits in many ways: that is slow only for rare tokens."""
    if (rule := too_wide(outline)) is not None:
        return Explosion(rule, _TOO_WIDE)
    return _Search(outline, excuse_prose).run()


def is_proven_tame(outline: Outline) -> bool:
    """Whether the search ends before its budget does. A rewrite may only have spread an explosion thin."""
    search = _Search(outline, excuse_prose=False)
    return too_wide(outline) is None and search.run() is None and not search.queue


class _Search:
    """Best first: the state with the most stacks on one terminal is the next to be fed a character."""

    def __init__(self, outline: Outline, excuse_prose: bool) -> None:
        self.outline = outline
        self.excuse_prose = excuse_prose
        self.contexts = {outline.grammar.root: EMPTY}
        self.stacks = Stacks(outline.grammar)
        self.budget = _BUDGET + len(outline.grammar.text) // 16
        self.queue: list[_Entry] = []
        self.crowded: list[_Entry] = []  # all that were ever queued with several stacks on one terminal
        self.arrivals = count()
        self.places: dict[frozenset[tuple[int, ...]], tuple[int, int]] = {}  # visits, and the most stacks
        self.closures: dict[Stack, list[tuple[Charset, Stack]]] = {}
        self.runs_tried: set[tuple[frozenset[int], int]] = set()

    def run(self) -> Explosion | None:
        for rule in sorted(self.outline.deep_forks):
            self._offer(rule, frozenset(self.stacks.enter(rule, self._context(rule))))
        for overlap in self.outline.overlaps:
            for stack in islice(self._points_of_doubt(overlap), 16):
                self._offer(overlap.rule, frozenset([stack]))
        self.budget += len(self.queue) * 4
        record, spare = 1, _GROWTH_BUDGET
        while self.queue and self.budget > 0:
            priority, _, rule, state = heapq.heappop(self.queue)
            before = self.budget
            if problem := self._feed(rule, state):
                return Explosion(rule, problem)
            if -priority > record and spare > 0:
                record, spare, self.budget = -priority, spare - (before - self.budget), before
        return self._follow_crowds()

    def _follow_crowds(self) -> Explosion | None:
        crowded = heapq.nsmallest(_FOLLOWED, self.crowded)
        states = [state for *_, state in crowded]
        if states and keeps_growing(states, self.stacks, self._closure, suspect=bool(self.queue)):
            return Explosion(crowded[0][2], _TOO_MANY)
        return None

    def _context(self, rule: int) -> Stack:
        """What lies under a rule on the shortest way to it from root."""
        path, known = [], rule
        while known not in self.contexts:
            path.append(known)
            known = self.outline.first_calls[known][0]
        for callee in reversed(path):
            self.contexts[callee] = self.stacks.skip(self._stack_at(*self.outline.first_calls[callee]))
        return self.contexts[rule]

    def _stack_at(self, rule: int, alternative: int, place: int) -> Stack:
        position = self.stacks.automaton.positions(rule)[alternative][place]
        return self.stacks.push(position, 0, self._context(rule))

    def _points_of_doubt(self, overlap: Overlap) -> Iterator[Stack]:
        """Stacks at the optional tails of an item, where what follows the item could come instead."""
        outline, automaton = self.outline, self.stacks.automaton
        todo, seen = [self._stack_at(overlap.rule, overlap.alternative, overlap.place)], set()
        for call in islice(todo, 256):
            index = automaton.steps[self.stacks.frames[call].position]
            if not isinstance(index, int) or index in seen or not outline.goes_on[index] & overlap.mask:
                continue
            seen.add(index)
            rule, below = outline.rules[index], self.stacks.skip(call)
            last_round = max(rule.least - 1, 0)
            if index in outline.nullable or index in outline.deep_forks:
                yield call
            elif rule.least != rule.most:
                yield self.stacks.push(automaton.positions(index)[0][-1], last_round, below)
            for items, positions in zip(rule.alternatives, automaton.positions(index), strict=True):
                for back, item in enumerate(outline.leading(items[::-1])):
                    if type(item) is Ref:
                        todo.append(self.stacks.push(positions[-2 - back], last_round, below))

    def _offer(self, rule: int, state: frozenset[Stack]) -> None:
        """Queues a state, unless its place in the grammar has been seen and is not growing fast."""
        place = frozenset(map(self.stacks.tops.__getitem__, state))
        visits, most = self.places.get(place, (0, 0))
        # Linear growth, as from a dangling else, is harmless. It falls behind this bar within a few visits.
        if len(state) > most and len(state) * 8 >= visits * visits:
            self.places[place] = visits + 1, len(state)
            crowd = max(Counter(self.stacks.tops[stack][:1] for stack in state).values())
            entry = -crowd, next(self.arrivals), rule, state
            heapq.heappush(self.queue, entry)
            if crowd > 1:
                self.crowded.append(entry)

    def _feed(self, rule: int, state: frozenset[Stack]) -> str | None:
        waiting: set[tuple[Charset, Stack]] = set()
        for stack in state:
            waiting.update(self._closure(stack))
            if len(waiting) > MAX_STACKS:
                return _TOO_MANY
        self.budget -= len(waiting)
        offered = set()
        prose = {stack for ranges, stack in waiting if self.excuse_prose and contains(ranges, ord("e"))}
        for (low, high), takers in partition(waiting):
            self.budget -= len(takers) // 8
            if len(takers) == 1:  # whatever multiplies a lone stack later has a search of its own
                continue
            after = frozenset(takers)
            run = next((ord(char) for char in _RUNS if low <= ord(char) <= high), None)
            if after in offered and run is None:
                continue
            offered.add(after)
            length, excused = _LONGEST_RUN if run else _LONGEST_WORD, bool(run and after & prose)
            if self._merge(takers) and self._run_explodes(takers, run or low, length, excused):
                return _TOO_DEEP
            self._offer(rule, after)
        return None

    def _merge(self, stacks: list[Stack]) -> bool:
        """Whether two of the stacks lead to the same one."""
        reached: set[tuple[Charset, Stack]] = set()
        for closure in map(self._closure, stacks):
            if not reached.isdisjoint(closure):
                return True
            reached.update(closure)
            if len(reached) > MAX_STACKS:  # the state is refused when its turn comes
                break
        return False

    def _run_explodes(self, takers: list[Stack], code: int, length: int, excused: bool) -> bool:
        """Stacks that merge are few, but within one token llama.cpp does not merge them.

        Prose is excused only while it is flat. If it nests, the stacks themselves grow in number.
        """
        attempt = frozenset(self.stacks.frames[stack].position for stack in takers), code
        if attempt in self.runs_tried:
            return False
        self.runs_tried.add(attempt)
        paths = Counter(takers)
        totals, widths = [0, 0, len(takers)], [len(paths)]
        for _ in range(1, length):
            before, paths = paths, Counter()
            for stack, ways in before.items():
                for ranges, after in self._closure(stack):
                    if contains(ranges, code):
                        paths[after] += ways
                if len(paths) > MAX_STACKS:
                    return True
            self.budget -= len(paths)
            totals.append(paths.total())
            widths.append(len(paths))
            if not paths or totals[-1] < 1.4 * totals[-3]:  # too slow to reach the limit in one token
                return False
            if totals[-1] > MAX_PATHS:
                return not excused or widths[-1] > max(widths[: len(widths) * 2 // 3])
        return False

    def _closure(self, start: Stack) -> list[tuple[Charset, Stack]]:
        """The terminals that a stack leads to, each with the stack that is left once it has matched."""
        if start not in self.closures:
            found: list[tuple[Charset, Stack]] = []
            seen, todo = set(), [start]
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
        self.budget -= len(self.closures[start]) // 4
        return self.closures[start]


def _token_ranges(terminal: Token) -> Charset:
    assert isinstance(terminal.token, int), "names are resolved before the search"
    code = _TOKENS + terminal.token
    return ((0, code - 1), (code + 1, _TOKENS + 2**32)) if terminal.negated else ((code, code),)
