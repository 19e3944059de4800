"""Tests text against a grammar, with a deterministic automaton that is built as far as the text needs it.

A state is the set of stacks that llama.cpp would hold, as a tree whose equal parts are one object. A regular
grammar has a bounded number of states, and a character in a state that was met before costs one lookup.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from gateway.checks.charsets import Charset, contains, union
from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.automaton import Automaton
from gateway.checks.gbnf.model import Grammar, Token
from gateway.checks.gbnf.parser import parse

_SHOWN = 8  # ranges named in a message
_REMEMBERED = 300_000  # threads and moves, of a few hundred bytes each; past that, all is worked out anew
_MERGE_DEPTH = 50  # below it, stacks are left side by side


@dataclass(frozen=True, slots=True)
class Mismatch:
    position: int  # of the first character that does not fit; the sample's length if it ends too soon
    message: str


@dataclass(eq=False, slots=True)
class Entry:
    """A continuation: every way to go on from the end of a rule that was entered, or of a text."""

    callers: list["Thread"]
    shared: bool = False  # it stands for all that equal it; left recursion keeps one from that


Thread = tuple[int, int, Entry]  # position, count of rounds, and the call to return from
END = -1  # the position after the root, where the text may end


def matches(grammar_text: str, sample: str) -> bool:
    """Whether the whole sample is a sentence of the grammar. Raises if the grammar does not parse."""
    return Matcher(parse(lexer.clean(grammar_text))).mismatch(sample) is None


class Matcher:
    """Matches texts against one grammar. Token terminals match nothing: the caller spells them out first."""

    def __init__(self, grammar: Grammar) -> None:
        self.automaton = Automaton(grammar)
        self._entries: dict[frozenset[Thread], Entry] = {}
        self._waiting: dict[Entry, list[Thread]] = {}
        self._moves: dict[tuple[Entry, str], Entry] = {}
        self._remembered = 0
        end = self._share([(END, 0, Entry([]))])
        self._start = self._share([(*each, end) for each in self.automaton.rounds(grammar.root, 0)])

    def mismatch(self, sample: str) -> Mismatch | None:
        state = self.after(sample)
        if isinstance(state, Mismatch):
            return state
        if any(position == END for position, _, _ in self._advance(state)):
            return None
        return Mismatch(len(sample), f"expected {self._expected(state)}, found the end of the text")

    def after(self, text: str) -> Entry | Mismatch:
        """Every way to go on once `text` has matched."""
        state, moves = self._start, self._moves
        for index, char in enumerate(text):
            following = moves.get((state, char)) or self._move(state, char)
            if not following.callers:
                return Mismatch(index, f"expected {self._expected(state)}, found {char!r}")
            state = following
        return state

    def _move(self, state: Entry, char: str) -> Entry:
        if self._remembered > _REMEMBERED:
            self._remembered = 0
            for table in (self._entries, self._waiting, self._moves):
                table.clear()
        code = ord(char)
        threads = [
            (position + 1, count, call)
            for position, count, call in self._advance(state)
            if contains(self._takes(position), code)
        ]
        self._remembered += 1
        following = self._moves[state, char] = self._share(threads)
        return following

    def _advance(self, state: Entry) -> list[Thread]:
        """Its threads, each run up to its next character. Those that return from a call add that call's."""
        waiting, todo = self._waiting, [state]
        runs: dict[Entry, tuple[list[Thread], list[Entry]]] = {}
        while state not in waiting:
            if (entry := todo[-1]) in waiting:
                todo.pop()
            elif entry not in runs:
                runs[entry] = self._run(entry)
                todo += runs[entry][1]
            else:
                own, returns = runs.pop(entry)
                waiting[entry] = self._merged([*own, *(each for call in returns for each in waiting[call])])
                self._remembered += len(waiting[entry])
        return waiting[state]

    def _run(self, state: Entry) -> tuple[list[Thread], list[Entry]]:
        """The threads that reach a character, and the earlier calls that others return from."""
        automaton, todo = self.automaton, state.callers[::-1]
        waiting: list[Thread] = []
        seen: set[Thread] = set()
        calls: dict[int, Entry] = {}
        finished: dict[Entry, None] = {}

        def go_round(rule: int, done: int, call: Entry) -> Iterator[Thread]:
            yield from ((position, count, call) for position, count in automaton.rounds(rule, done))
            if done >= automaton.rules[rule].least and call not in finished:
                finished[call] = None
                yield from () if call.shared else call.callers

        while todo:
            thread = todo.pop()
            if thread in seen:
                continue
            seen.add(thread)
            position, count, call = thread
            step = () if position == END else automaton.steps[position]
            if step is None:
                todo += go_round(automaton.owners[position], count + 1, call)
            elif not isinstance(step, int):
                if not isinstance(step, Token):
                    waiting.append(thread)
            elif automaton.is_last(position, count):  # right recursion needs no stack
                todo += go_round(step, 0, call)
            else:
                if step not in calls:
                    calls[step] = Entry([])
                    todo += go_round(step, 0, calls[step])
                calls[step].callers.append((position + 1, count, call))
                if calls[step] in finished:
                    todo.append((position + 1, count, call))
        shared = self._share_all(list(calls.values()))
        return _replaced(waiting, shared), [call for call in finished if call.shared]

    def _share_all(self, new: list[Entry]) -> dict[Entry, Entry]:
        """Shares each new entry, after its callers. In a circle, one keeps its caller as it is."""
        shared: dict[Entry, Entry] = {}
        unseen, todo = set(new), new[::-1]
        while todo:
            if (entry := todo[-1]) in unseen:
                unseen.remove(entry)
                todo += (call for _, _, call in entry.callers if call in unseen)
            elif todo.pop() not in shared:
                shared[entry] = self._share(_replaced(entry.callers, shared))
        return shared

    def _share(self, threads: Sequence[Thread], depth: int = 0) -> Entry:
        if (entry := self._entries.get(key := frozenset(threads))) is None:
            merged = self._merged(threads, depth)
            entry = self._entries[key] = self._entries.setdefault(frozenset(merged), Entry(merged, True))
            self._remembered += len(key)
        return entry

    def _merged(self, threads: Iterable[Thread], depth: int = 0) -> list[Thread]:
        """Threads at the same place become one, whose call has the callers of them all."""
        places: dict[tuple[int, int], dict[Entry, None]] = {}
        for position, count, call in threads:
            places.setdefault((position, count), {})[call] = None
        merged: list[Thread] = []
        for place, calls in places.items():
            if len(calls) > 1 and depth < _MERGE_DEPTH and all(call.shared for call in calls):
                calls = {self._share([each for call in calls for each in call.callers], depth + 1): None}
            merged += [(*place, call) for call in calls]
        return merged

    def _takes(self, position: int) -> Charset:
        return () if position == END else cast(Charset, self.automaton.steps[position])

    def _expected(self, state: Entry) -> str:
        ranges = union(span for position, _, _ in self._advance(state) for span in self._takes(position))
        names = [repr(chr(low)) if low == high else f"{chr(low)!r} to {chr(high)!r}" for low, high in ranges]
        return " or ".join(names[:_SHOWN] + ["others"] * (len(names) > _SHOWN)) or "the end of the text"


def _replaced(threads: Iterable[Thread], shared: dict[Entry, Entry]) -> list[Thread]:
    return [(position, count, shared.get(call, call)) for position, count, call in threads]
