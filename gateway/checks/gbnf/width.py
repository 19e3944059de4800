"""Counts the paths that llama.cpp walks at one point of a grammar, without matching any text.

Paths, not distinct stacks: llama.cpp's check for left recursion walks each one.
"""

from collections import defaultdict

from gateway.checks.gbnf.model import Ref, Rule
from gateway.checks.gbnf.outline import Outline

MAX_STACKS = 2048  # about half a second for one token, with a vocabulary of 50,000


def too_wide(outline: Outline) -> int | None:
    """A rule at which too many paths open, if there is one."""
    rules = outline.rules
    opens, empties = [0] * len(rules), [0] * len(rules)  # paths to a terminal, and paths that match nothing
    for index in outline.order:
        rule = rules[index]
        once_open = once_empty = 0
        for items in rule.alternatives:
            ways = 1
            for item in items:
                if type(item) is not Ref:
                    once_open += ways
                    break
                once_open += ways * opens[item.rule]
                if not empties[item.rule]:
                    break
                ways = min(ways * empties[item.rule], MAX_STACKS + 1)
            else:
                once_empty += ways
        if rule.least == rule.most == 1:
            opens[index], empties[index] = once_open, once_empty
        else:
            opens[index], empties[index] = _repeated(rule, once_open, once_empty)
        if opens[index] + empties[index] > MAX_STACKS:
            return index
    return _too_wide_inside(outline, opens, empties)


def _repeated(rule: Rule, once_open: int, once_empty: int) -> tuple[int, int]:
    """The paths of all rounds, from those of one. Counting stops once they are too many."""
    opens = empties = 0
    ways, done = 1, 0
    while ways and opens + empties <= MAX_STACKS:
        if ways > MAX_STACKS:
            return opens, ways
        empties += ways * (done >= rule.least)
        if done == rule.most:
            break
        opens += ways * once_open
        ways, done = ways * once_empty, done + 1
    return opens, empties


def _too_wide_inside(outline: Outline, opens: list[int], empties: list[int]) -> int | None:
    """The same for the paths that open after an item, rather than at the start of a rule."""
    rules = outline.rules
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
