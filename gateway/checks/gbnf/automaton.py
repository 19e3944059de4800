"""A grammar laid out flat, one position for each character, as llama.cpp runs it."""

from bisect import bisect_left
from collections.abc import Iterator

from gateway.checks.charsets import Charset
from gateway.checks.gbnf.model import Chars, Grammar, Item, Literal, Ref, Token

# What stands at a position: characters to match, a token, a rule to call, or the end of an alternative.
Step = Charset | Token | int | None


class Automaton:
    """A grammar as a flat list of steps. Rules are laid out on first use, so a look at one is cheap."""

    def __init__(self, grammar: Grammar) -> None:
        self.rules = grammar.rules
        self.steps: list[Step] = []
        self.owners: list[int] = []  # the rule of each position
        self._ends: list[int] = []
        self._positions: dict[int, list[list[int]]] = {}

    def positions(self, rule: int) -> list[list[int]]:
        """For each alternative, where each item starts, and then its end."""
        if rule not in self._positions:
            self._positions[rule] = [self._lay_out(items) for items in self.rules[rule].alternatives]
            self.owners += [rule] * (len(self.steps) - len(self.owners))
        return self._positions[rule]

    def rounds(self, rule: int, done: int) -> Iterator[tuple[int, int]]:
        """The ways to go through a rule once more after `done` rounds, as a position and a count."""
        least, most = self.rules[rule].least, self.rules[rule].most
        if most is None or done < most:
            count = min(done, least) if most is None else done  # an open count stops mattering
            for alternative in self.positions(rule):
                yield alternative[0], count

    def is_last(self, position: int, count: int) -> bool:
        """Whether nothing of the rule can follow. llama.cpp keeps no frame for it then."""
        return self.steps[position + 1] is None and self.rules[self.owners[position]].most == count + 1

    def closing_step(self, position: int) -> Step:
        """The last step of the alternative that a position is in."""
        return self.steps[self._ends[bisect_left(self._ends, position)] - 1]

    def _lay_out(self, items: list[Item]) -> list[int]:
        starts = []
        for item in items:
            starts.append(len(self.steps))
            match item:
                case Ref():
                    self.steps.append(item.rule)
                case Literal():
                    self.steps += [((code, code),) for code in map(ord, item.text)]
                case Chars():
                    self.steps.append(item.ranges)
                case Token():
                    self.steps.append(item)
        self._ends.append(len(self.steps))
        self.steps.append(None)
        return [*starts, len(self.steps) - 1]
