"""What each rule can start and end with, and where the next character leaves a choice open.

Sets of characters are bit masks: exact for ASCII and hashed beyond it, so an overlap is never missed.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from gateway.checks.charsets import Charset
from gateway.checks.gbnf.model import Chars, Grammar, Item, Literal, Ref, Token, unsafe
from gateway.checks.graphs import completable

_BUCKETS = 127  # for what lies beyond ASCII
_ANY_CHARACTER = (1 << 128 + _BUCKETS) - 1
_TOKEN = _ANY_CHARACTER + 1
# Text ends with this mark and a negated token starts with it, so the two in a row show as an overlap.
SEAM = _TOKEN << 1


class Overlap(NamedTuple):
    """An item that may either go on or end on the characters in `mask`."""

    rule: int
    alternative: int
    place: int
    mask: int


class Outline:
    """A grammar's FIRST sets, nullable rules and conflicts. Raises `unsafe_grammar` for left recursion."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.rules = grammar.rules
        self.nullable = self._complete(with_text=False)
        self.leading_calls = [  # of each rule, those that can come before any text
            {ref.rule: ref for items in rule.alternatives for ref in self.leading(items) if type(ref) is Ref}
            for rule in self.rules
        ]
        self.order = self._leading_calls_first()
        self.first = [0] * len(self.rules)
        for index in self.order:
            for items in self.rules[index].alternatives:
                self.first[index] |= self.first_of(items)

    @cached_property
    def first_calls(self) -> dict[int, tuple[int, int, int]]:
        """For each rule that root leads to, its nearest call: a rule, an alternative and a place in it."""
        calls, found = {}, [self.grammar.root]
        for rule in found:
            for alternative, items in enumerate(self.rules[rule].alternatives):
                for place, item in enumerate(items):
                    if type(item) is Ref and item.rule not in calls and item.rule != found[0]:
                        calls[item.rule] = rule, alternative, place
                        found.append(item.rule)
        return calls

    @cached_property
    def reachable(self) -> list[int]:
        return [self.grammar.root, *self.first_calls]

    def endless(self) -> list[int]:
        """The rules that root leads to, and that no text completes."""
        finishing = self._complete(with_text=True)
        return [rule for rule in self.reachable if rule not in finishing]

    @cached_property
    def goes_on(self) -> list[int]:
        """For each rule, what it can go on with at a point where it could also end."""
        masks = [0] * len(self.rules)
        callers = defaultdict(list)
        for index, rule in enumerate(self.rules):
            if index in self.deep_forks:  # one alternative may end where another goes on
                masks[index] = _ANY_CHARACTER | _TOKEN
            elif index in self.nullable or rule.least != rule.most:
                masks[index] = self.first[index] & ~SEAM
            for items in rule.alternatives:
                for item in self.leading(items[::-1]):
                    if type(item) is Ref:
                        callers[item.rule].append(index)
                    elif type(item) is not Token:
                        masks[index] |= SEAM
        todo = list(callers)
        while todo:
            callee = todo.pop()
            for caller in callers.get(callee, ()):
                if masks[callee] & ~masks[caller]:
                    masks[caller] |= masks[callee]
                    todo.append(caller)
        return masks

    @cached_property
    def forks(self) -> list[int]:
        """The rules whose alternatives can start alike."""
        found = []
        for rule in self.reachable:
            alternatives = self.rules[rule].alternatives
            # A sum carries where masks overlap.
            if len(alternatives) > 1 and sum(map(self.first_of, alternatives)) != self.first[rule]:
                found.append(rule)
        return found

    @cached_property
    def deep_forks(self) -> set[int]:
        """The forks that fixed text does not settle, as it does in a list of words or of JSON keys."""
        fixed = [""] * len(self.rules)  # text that the rule must open with

        def opening(items: list[Item]) -> str:
            if type(items[0]) is Ref:
                return fixed[items[0].rule]
            return items[0].text if type(items[0]) is Literal else ""

        for index in self.order if self.forks else ():
            alternatives = self.rules[index].alternatives
            if len(alternatives) == 1 and alternatives[0] and self.rules[index].least:
                fixed[index] = opening(alternatives[0])
        openings = {
            rule: sorted(map(opening, filter(None, self.rules[rule].alternatives))) for rule in self.forks
        }
        return {rule for rule, texts in openings.items() if any(b.startswith(a) for a, b in pairwise(texts))}

    @cached_property
    def overlaps(self) -> list[Overlap]:
        found = []
        goes_on = self.goes_on
        for index in self.reachable:
            rule = self.rules[index]
            again = self.first[index] if rule.repeats else 0
            for alternative, items in enumerate(rule.alternatives):
                if len(items) < 2 and not again:
                    continue
                after = again
                for place in range(len(items) - 1, -1, -1):
                    item = items[place]
                    if type(item) is Ref:
                        mask = after & goes_on[item.rule]
                        after = self.first[item.rule] | (after if item.rule in self.nullable else 0)
                    else:
                        mask = 0 if type(item) is Token else after & SEAM
                        after = _first_of_terminal(item)
                    if mask:
                        found.append(Overlap(index, alternative, place, mask))
        return found

    def leading(self, items: list[Item]) -> Iterator[Item]:
        """The items up to and including the first that cannot be empty."""
        for item in items:
            yield item
            if type(item) is not Ref or item.rule not in self.nullable:
                return

    def is_nullable(self, items: list[Item]) -> bool:
        return all(type(item) is Ref and item.rule in self.nullable for item in items)

    def first_of(self, items: list[Item]) -> int:
        mask = 0
        for item in self.leading(items):
            mask |= self.first[item.rule] if type(item) is Ref else _first_of_terminal(item)
        return mask

    def _complete(self, *, with_text: bool) -> dict[int, None]:
        """The rules that some text completes or, without `with_text`, that the empty text does."""
        return completable(
            (index, [item.rule for item in items if type(item) is Ref])
            for index, rule in enumerate(self.rules)
            for items in (rule.alternatives if rule.least else [[]])
            if with_text or {Ref}.issuperset(map(type, items))
        )

    def _leading_calls_first(self) -> list[int]:
        order = completable(enumerate(self.leading_calls))
        if len(order) == len(self.rules):
            return list(order)
        # Every call that is left leads into a circle.
        rule, seen = next(rule for rule in range(len(self.rules)) if rule not in order), set()
        while rule not in seen:
            seen.add(rule)
            caller, rule = rule, next(callee for callee in self.leading_calls[rule] if callee not in order)
        problem = (
            f"left recursion: '{self.rules[rule].name[:60]}' can reach itself before it has matched any text."
            ' Write a loop in its place, as in: sum ::= term ("+" term)*'
        )
        raise unsafe(self.grammar.text, self.rules[caller].name, self.leading_calls[caller][rule].at, problem)


def _first_of_terminal(item: Item) -> int:
    if type(item) is Literal:
        return _bit(ord(item.text[0]))
    assert isinstance(item, Chars | Token)
    return mask_of(item.ranges if isinstance(item, Chars) else item)


def mask_of(terminal: Charset | Token) -> int:
    if isinstance(terminal, Token):
        return _ANY_CHARACTER | _TOKEN | SEAM if terminal.negated else _TOKEN
    mask = 0
    for low, high in terminal:
        if low < 128:
            mask |= (2 << min(high, 127)) - (1 << low)
            low = 128
        if high - low >= _BUCKETS:
            mask |= _ANY_CHARACTER >> 128 << 128
        else:
            for code in range(low, high + 1):
                mask |= _bit(code)
    return mask


def _bit(code: int) -> int:
    return 1 << (code if code < 128 else 128 + code % _BUCKETS)
