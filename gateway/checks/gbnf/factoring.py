"""Rewrites an ambiguous grammar into one for the same language that llama.cpp can run.

`sum ::= term "+" sum | term` is a common way to write a grammar, and doubles llama.cpp's stacks at every
open parenthesis. Each rule that leaves a choice open is made deterministic by the subset construction. A
call counts as one symbol, and is inlined only where it competes with something else.
"""

from collections import defaultdict
from collections.abc import Iterable

from gateway.checks.charsets import union
from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.automaton import Step
from gateway.checks.gbnf.model import Chars, Item, Literal, Ref, Token
from gateway.checks.gbnf.outline import SEAM, Outline, mask_of
from gateway.checks.gbnf.stacks import EMPTY, Stack, Stacks, partition

_BUDGET, _MAX_BUDGET = 40_000, 400_000  # stacks to look at; a large grammar gets more


class _TooLarge(Exception):
    pass


def factor(outline: Outline, *, tails: bool) -> str | None:
    """The rewritten grammar, or None if it grows too large.

    With `tails`, a call is also inlined where its end is in doubt. That settles more, and costs more.
    """
    writer = _Factoring(outline, tails).writer
    try:
        return writer.grammar(writer.name(outline.grammar.root))
    except _TooLarge:
        return None


class _Factoring:
    def __init__(self, outline: Outline, tails: bool) -> None:
        self.outline = outline
        self.tails = tails
        self.stacks = Stacks(outline.grammar)
        self.budget = min(_BUDGET + len(outline.grammar.text), _MAX_BUDGET)
        self.rank = {rule: rank for rank, rule in enumerate(outline.order)}
        self.ambiguous = {*outline.forks, *(overlap.rule for overlap in outline.overlaps if tails)}
        self.writer = lexer.RuleWriter(self._body)

    def _body(self, source: int | frozenset[Stack]) -> str:
        """Of a rule, or of a state of the construction."""
        return self._rule(source) if isinstance(source, int) else self._state(source)

    def _rule(self, index: int) -> str:
        rule = self.outline.rules[index]
        ways_to_be_empty = sum(map(self.outline.is_nullable, rule.alternatives)) + (rule.least != rule.most)
        if index in self.ambiguous or ways_to_be_empty > 1:
            return self._state(self.stacks.enter(index, EMPTY))
        body = " | ".join(" ".join(map(self._item, items)) or '""' for items in rule.alternatives)
        return body if rule.least == rule.most == 1 else f"{body}{{{rule.least},{rule.most or ''}}}"

    def _item(self, item: Item) -> str:
        match item:
            case Literal():
                return lexer.write_string(item.text)
            case Chars():
                return lexer.write_class(item.ranges)
            case Ref():
                return self.writer.name(item.rule)
            case Token():
                return f"{'!' * item.negated}<[{item.token}]>"

    def _state(self, state: Iterable[Stack]) -> str:
        settled = self._settle(state)
        waiting, symbols = [], defaultdict(set)
        for stack in settled - {EMPTY}:
            step = self._step(stack)
            if isinstance(step, int | Token):
                symbol = self.writer.name(step) if isinstance(step, int) else self._item(step)
                symbols[symbol].add(self.stacks.skip(stack))
            elif step is not None:
                waiting.append((step, self.stacks.skip(stack)))
        spans = defaultdict(list)
        for span, takers in partition(waiting):
            self._spend(1 + len(takers) // 8)
            spans[frozenset(takers)].append(span)
        symbols |= {lexer.write_class(union(ranges)): set(after) for after, ranges in spans.items()}
        alternatives = [symbol + self._rest(frozenset(after)) for symbol, after in symbols.items()]
        return " | ".join(alternatives + ['""'] * (EMPTY in settled))

    def _rest(self, state: frozenset[Stack]) -> str:
        """What follows a symbol. Text that a lone stack must match needs no rule for each character."""
        text = []
        while len(state) == 1:
            (stack,) = state
            step = self._step(stack)
            if not isinstance(step, tuple) or isinstance(step, Token) or step[0][0] != step[-1][1]:
                break
            self._spend(1)
            text.append(chr(step[0][0]))
            state = frozenset([self.stacks.skip(stack)])
        literal = f" {lexer.write_string(''.join(text))}" if text else ""
        parts = self._split(*state) if len(state) == 1 else [state]
        return literal + "".join(f" {self.writer.name(part)}" for part in parts if part != {EMPTY})

    def _split(self, stack: Stack) -> list[frozenset[Stack]]:
        """Makes the rest of an inlined rule a call again once its end is certain, or nesting never ends."""
        position, done, below = self.stacks.frames[stack]
        automaton = self.stacks.automaton
        if below != EMPTY and not automaton.rules[automaton.owners[position]].repeats:
            closing = automaton.closing_step(position)
            if not isinstance(closing, int) or not self.outline.goes_on[closing] & ~SEAM:
                return [frozenset([self.stacks.push(position, done, EMPTY)]), frozenset([below])]
        return [frozenset([stack])]

    def _settle(self, state: Iterable[Stack]) -> set[Stack]:
        """Unfolds stacks until each is empty, or waits for a terminal or for a call that has no rival."""
        settled: set[Stack] = set()
        seen: set[Stack] = set()
        todo = list(state)
        while todo:
            while todo:
                self._spend(1)
                stack = todo.pop()
                if stack not in seen:
                    seen.add(stack)
                    if stack != EMPTY and self._step(stack) is None:
                        todo += self.stacks.unfold(stack) or ()
                    else:
                        settled.add(stack)
            for stack in self._to_inline(settled):
                settled.remove(stack)
                todo += self.stacks.unfold(stack) or ()
        return settled

    def _to_inline(self, settled: set[Stack]) -> list[Stack]:
        outline = self.outline
        self._spend(len(settled) // 2)
        calls, terminals = defaultdict(list), set()
        for stack in settled - {EMPTY}:
            step = self._step(stack)
            if isinstance(step, int):
                calls[step].append(stack)
            elif step is not None:
                terminals.add(step)
        taken = contested = 0
        for terminal in terminals if calls else ():
            taken |= mask_of(terminal)
        for rule in calls:
            contested |= taken & outline.first[rule]
            taken |= outline.first[rule]

        # A rule can open only with rules of lower rank, so inlining the highest first lets rivals meet.
        for rule in sorted(calls, key=self.rank.__getitem__, reverse=True):
            # What follows a call that can be empty may compete with the other stacks.
            hides_rival = rule in outline.nullable and len(calls[rule]) < len(settled)
            has_rival = outline.first[rule] & contested or hides_rival
            if has_rival or any(self._end_in_doubt(rule, stack) for stack in calls[rule]):
                chosen = [stack for stack in calls[rule] if not self._recurses(stack)]
                if chosen:
                    return chosen
        return []

    def _end_in_doubt(self, rule: int, call: Stack) -> bool:
        if not self.tails or not (goes_on := self.outline.goes_on[rule]):
            return False
        todo, seen = [self.stacks.skip(call)], {EMPTY}
        while todo:
            self._spend(1)
            stack = todo.pop()
            if stack in seen:
                continue
            seen.add(stack)
            step = self._step(stack)
            if step is None:
                todo += self.stacks.unfold(stack) or ()
            elif goes_on & (self.outline.first[step] if isinstance(step, int) else mask_of(step)):
                return True
            elif step in self.outline.nullable:
                todo.append(self.stacks.skip(stack))
        return False

    def _recurses(self, call: Stack) -> bool:
        """Whether the call is made from inside itself, where inlining would never end."""
        top, *below = self.stacks.walk(call)
        self._spend(len(below) // 8)
        return any(frame.position == top.position + 1 for frame in below)

    def _step(self, stack: Stack) -> Step:
        return None if stack == EMPTY else self.stacks.automaton.steps[self.stacks.frames[stack].position]

    def _spend(self, stacks: int) -> None:
        self.budget -= stacks
        if self.budget < 0:
            raise _TooLarge
