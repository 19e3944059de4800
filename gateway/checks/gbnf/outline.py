"""What each rule can start and end with, and where the next character leaves a choice open.

Sets of characters are bit masks: exact for ASCII and hashed beyond it, so an overlap is never missed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from gateway.checks.charsets import Charset
from gateway.checks.gbnf.model import Chars, Grammar, Item, Literal, Ref, Rule, Token, unsafe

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
        self.nullable = self._complete(range(len(self.rules)), with_text=False)
        self.leading_calls: list[dict[int, Ref]] = []  # of each rule, those that can come before any text
        self.first: list[int] = []
        for rule in self.rules:
            self._read_openings(rule)
        self.order = self._leading_calls_first()
        for index in self.order:
            for callee in self.leading_calls[index]:
                self.first[index] |= self.first[callee]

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
        finishing = self._complete(reversed(self.reachable), with_text=True)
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
                for item in reversed(items):
                    if type(item) is not Ref:
                        masks[index] |= 0 if type(item) is Token else SEAM
                        break
                    callers[item.rule].append(index)
                    if item.rule not in self.nullable:
                        break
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
        for item in items:
            if type(item) is not Ref:
                return mask | _first_of_terminal(item)
            mask |= self.first[item.rule]
            if item.rule not in self.nullable:
                break
        return mask

    def _complete(self, rules: Iterable[int], *, with_text: bool) -> set[int]:
        """The rules that some text completes or, without `with_text`, that the empty text does.

        An alternative is read up to its first call that is not known to complete, and waits there.
        """
        found: set[int] = set()
        waiting: dict[int, list[tuple[int, Iterator[Item]]]] = defaultdict(list)
        for start in rules:
            rule = self.rules[start]
            todo = [(start, iter(items)) for items in (rule.alternatives if rule.least else [[]])]
            while todo:
                index, rest = todo.pop()
                if index in found:
                    continue
                for item in rest:
                    if type(item) is not Ref:
                        if not with_text:
                            break
                    elif item.rule not in found:
                        waiting[item.rule].append((index, rest))
                        break
                else:
                    found.add(index)
                    todo += waiting.pop(index, ())
        return found

    def _read_openings(self, rule: Rule) -> None:
        calls, mask = {}, 0
        for items in rule.alternatives:
            for item in items:
                if type(item) is not Ref:
                    mask |= _first_of_terminal(item)
                    break
                calls[item.rule] = item
                if item.rule not in self.nullable:
                    break
        self.leading_calls.append(calls)
        self.first.append(mask)

    def _leading_calls_first(self) -> list[int]:
        callers = defaultdict(list)
        for caller, callees in enumerate(self.leading_calls):
            for callee in callees:
                callers[callee].append(caller)
        missing = list(map(len, self.leading_calls))
        order = [rule for rule, count in enumerate(missing) if not count]
        for callee in order:
            for caller in callers.get(callee, ()):
                missing[caller] -= 1
                if not missing[caller]:
                    order.append(caller)
        if len(order) == len(self.rules):
            return order

        # Every call that is left leads into a circle.
        rule, seen = next(rule for rule, count in enumerate(missing) if count), set()
        while rule not in seen:
            seen.add(rule)
            call = next(call for call in self.leading_calls[rule].values() if missing[call.rule])
            caller, rule = rule, call.rule
        problem = (
            f"left recursion: '{self.rules[rule].name[:60]}' can reach itself before it has matched any text."
            ' Write a loop in its place, as in: sum ::= term ("+" term)*'
        )
        raise unsafe(self.grammar.text, self.rules[caller].name, call.at, problem)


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
