"""Tests text against a grammar. Stacks share their tails, so ambiguity costs polynomial time at worst."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.automaton import Automaton
from gateway.checks.gbnf.model import Grammar, Ranges, Token
from gateway.checks.gbnf.parser import parse

_SHOWN = 8  # ranges named in a message


@dataclass(frozen=True, slots=True)
class Mismatch:
    position: int  # of the first character that does not fit; the sample's length if it ends too soon
    message: str


@dataclass(eq=False, slots=True)
class Entry:
    """One rule entered at one place in the sample, and everyone who waits for it to finish."""

    callers: list["Thread"] = field(default_factory=list)


Thread = tuple[int, int, Entry]  # position, count of rounds, and the call to return from


def matches(grammar_text: str, sample: str) -> bool:
    """Whether the whole sample is a sentence of the grammar. Raises if the grammar does not parse."""
    return Matcher(parse(lexer.clean(grammar_text))).mismatch(sample) is None


class Matcher:
    """Token terminals match no text here: the caller, who knows the vocabulary, spells them out first."""

    def __init__(self, grammar: Grammar) -> None:
        self.automaton = Automaton(grammar)
        self._root = grammar.root

    def mismatch(self, sample: str) -> Mismatch | None:
        start = Entry()
        threads = self.after(sample, start)
        if isinstance(threads, Mismatch):
            return threads
        waiting, finished = self._advance(threads)
        if start in finished:
            return None
        return Mismatch(len(sample), f"expected {_expected(waiting)}, found the end of the text")

    def after(self, text: str, start: Entry) -> list[Thread] | Mismatch:
        """Every way to go on once `text` has matched. `start` stands for the root."""
        threads = [(position, count, start) for position, count in self.automaton.rounds(self._root, 0)]
        for index, char in enumerate(text):
            waiting, _ = self._advance(threads)
            code = ord(char)
            threads = [
                (position + 1, count, call)
                for ranges, (position, count, call) in waiting
                if any(low <= code <= high for low, high in ranges)
            ]
            if not threads:
                return Mismatch(index, f"expected {_expected(waiting)}, found {char!r}")
        return threads

    def _advance(self, todo: list[Thread]) -> tuple[list[tuple[Ranges, Thread]], set[Entry]]:
        """Runs every thread up to its next character."""
        automaton = self.automaton
        waiting: list[tuple[Ranges, Thread]] = []
        seen: set[Thread] = set()
        calls: dict[int, Entry] = {}
        finished: set[Entry] = set()

        def go_round(rule: int, done: int, call: Entry) -> Iterator[Thread]:
            yield from ((position, count, call) for position, count in automaton.rounds(rule, done))
            if done >= automaton.rules[rule].least and call not in finished:
                finished.add(call)
                yield from call.callers

        while todo:
            thread = todo.pop()
            if thread in seen:
                continue
            seen.add(thread)
            position, count, call = thread
            step = automaton.steps[position]
            if step is None:
                todo += go_round(automaton.owners[position], count + 1, call)
            elif not isinstance(step, int):
                if not isinstance(step, Token):
                    waiting.append((step, thread))
            elif automaton.is_last(position, count):  # keeps right recursion linear
                todo += go_round(step, 0, call)
            else:
                if step not in calls:
                    calls[step] = Entry()
                    todo += go_round(step, 0, calls[step])
                calls[step].callers.append((position + 1, count, call))
                if calls[step] in finished:
                    todo.append((position + 1, count, call))
        return waiting, finished


def _expected(waiting: list[tuple[Ranges, Thread]]) -> str:
    ranges = lexer.merge(span for spans, _ in waiting for span in spans)
    names = [repr(chr(low)) if low == high else f"{chr(low)!r} to {chr(high)!r}" for low, high in ranges]
    return " or ".join(names[:_SHOWN] + ["others"] * (len(names) > _SHOWN)) or "the end of the text"
