"""Refuses a token terminal whose opening characters also match the text just before it.

In `" " <[260]>`, where 260 is " the", llama.cpp lets the token stand for both items when it samples, finds
that it stands for neither when it accepts it, and aborts.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import cast

from gateway.checks.charsets import Charset, contains
from gateway.checks.gbnf.automaton import Automaton
from gateway.checks.gbnf.model import Grammar, Token, unsafe
from gateway.checks.gbnf.parser import parse
from gateway.checks.graphs import breadth_first

_Node = int | tuple[str, int]  # a position, or the way into or out of a rule


def check_seams(text: str, pieces: Mapping[int, str]) -> None:
    """`pieces` has the text of each token that the grammar asks for by id."""
    grammar = parse(text)
    flow = _Flow(grammar)
    for token in dict.fromkeys(terminal.token for terminal in flow.terminals.values()):
        piece = token if isinstance(token, str) else pieces.get(token, "")
        places = {place for place in flow.characters if not flow.swallows(place, piece)}
        for length, char in enumerate(piece[:-1], 1):
            places = flow.reach([place + 1 for place in places if flow.takes(place, char)])
            for place in sorted(places & flow.terminals.keys()):
                if flow.terminals[place].token == token:
                    owner = grammar.rules[flow.automaton.owners[place]]
                    problem = (
                        f"this token starts with {piece[:length]!r}, and so can the text before it end."
                        " llama.cpp aborts on that. Keep those characters out of the text, or write the"
                        " token as a string."
                    )
                    raise unsafe(text, owner.name, flow.terminals[place].at, problem)


class _Flow:
    """What may follow each position. A rule returns to all of its callers, which errs towards refusing."""

    def __init__(self, grammar: Grammar) -> None:
        self.automaton = automaton = Automaton(grammar)
        self._root = grammar.root
        self._callers: dict[int, list[int]] = defaultdict(list)
        self.characters: list[int] = []
        self.terminals: dict[int, Token] = {}
        automaton.positions(grammar.root)
        for place, step in enumerate(automaton.steps):  # which grows as rules are laid out
            if isinstance(step, int):
                self._callers[step].append(place)
                automaton.positions(step)
            elif isinstance(step, Token):
                self.terminals |= {} if step.negated else {place: step}
            elif step is not None:
                self.characters.append(place)

    def takes(self, place: int, char: str) -> bool:
        step = self.automaton.steps[place]
        return type(step) is tuple and contains(cast(Charset, step), ord(char))

    def swallows(self, place: int, piece: str) -> bool:
        """Whether this is a loop, such as `.*`, that survives by taking the whole token as text."""
        if not all(self.takes(place, char) for char in piece):
            return False
        steps, todo, seen = self.automaton.steps, [place], set()
        while todo:
            place = todo.pop()
            if steps[place - 1] is not None or steps[place + 1] is not None:
                return False
            rule = self.automaton.owners[place]
            if self.automaton.rules[rule].most is not None and rule not in seen:
                if rule == self._root:
                    return False
                seen.add(rule)
                todo += self._callers[rule]
        return True

    def reach(self, places: list[_Node]) -> set[int]:
        """The positions that these lead to without any text."""
        return {node for node in breadth_first(places, self._next) if isinstance(node, int)}

    def _next(self, node: _Node) -> Iterator[_Node]:
        automaton = self.automaton
        if isinstance(node, tuple):
            way, rule = node
            if way == "leave":
                yield from (caller + 1 for caller in self._callers[rule])
            if way == "enter" or automaton.rules[rule].repeats:
                yield from (start for start, _ in automaton.rounds(rule, 0))
        elif isinstance(step := automaton.steps[node], int):
            yield "enter", step
            if automaton.rules[step].least == 0:
                yield node + 1
        elif step is None:
            yield "leave", automaton.owners[node]
