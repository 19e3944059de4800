"""Random sentences of a grammar: all that a model under it could say, however unlikely."""

import random
from math import inf

from gateway.checks.gbnf.model import Chars, Grammar, Item, Literal, Ref


class Sentences:
    def __init__(self, grammar: Grammar, rng: random.Random) -> None:
        self.grammar = grammar
        self.rng = rng
        self.shortest = [inf] * len(grammar.rules)
        while (better := list(map(self._rule_length, range(len(grammar.rules))))) != self.shortest:
            self.shortest = better

    def _rule_length(self, index: int) -> float:
        rule = self.grammar.rules[index]
        return rule.least and rule.least * min(map(self._length, rule.alternatives))

    def _length(self, items: list[Item]) -> float:
        return sum(self.shortest[item.rule] if isinstance(item, Ref) else 1 for item in items)

    def draw(self) -> str:
        pieces: list[str] = []
        todo: list[Item] = [Ref(0, self.grammar.root)]
        while todo:
            item = todo.pop()
            if isinstance(item, Literal):
                pieces.append(item.text)
            elif isinstance(item, Chars):
                low, high = self.rng.choice(item.ranges)
                code = self.rng.choice([low, high, self.rng.randint(low, min(high, low + 99))])
                pieces.append(chr(code) if not 0xD800 <= code <= 0xDFFF else "\ue000")
            elif isinstance(item, Ref):
                todo += self._expand(item.rule, hurry=len(pieces) > 300)
        return "".join(pieces)

    def _expand(self, index: int, hurry: bool) -> list[Item]:
        rule = self.grammar.rules[index]
        if hurry:
            return min(rule.alternatives, key=self._length)[::-1] * rule.least
        most = rule.least + 3 if rule.most is None or rule.most > 70 + rule.least else rule.most
        rounds = self.rng.choice([rule.least, min(rule.least + 1, most), most])
        return [item for _ in range(rounds) for item in self.rng.choice(rule.alternatives)[::-1]]
