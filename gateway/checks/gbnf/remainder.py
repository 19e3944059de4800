"""The grammar of what may follow a text, so that an answer that broke off can go on under its constraint."""

from collections.abc import Iterator

from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.automaton import Automaton
from gateway.checks.gbnf.matcher import END, Entry, Matcher, Mismatch, Thread
from gateway.checks.gbnf.model import Token
from gateway.checks.gbnf.parser import parse
from gateway.checks.gbnf.samples import has_tokens


def remainder(grammar: str, text: str) -> str | None:
    """None if no sentence begins with `text`, or if the grammar names tokens, which a text does not show."""
    grammar = lexer.clean(grammar)
    if has_tokens(grammar):
        return None
    matcher = Matcher(parse(grammar))
    state = matcher.after(text)
    return None if isinstance(state, Mismatch) else _Writer(matcher.automaton).write(state.callers)


class _Writer:
    """Writes a rule for one round of each old rule, and for what follows each entry that is open."""

    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._rules = lexer.RuleWriter(self._body)

    def write(self, threads: list[Thread]) -> str:
        return self._rules.grammar(self._choice(threads))

    def _body(self, source: int | Entry) -> str:
        if isinstance(source, Entry):
            return self._choice(source.callers)
        return " | ".join(" ".join(self._items(at[0])) or '""' for at in self._automaton.positions(source))

    def _choice(self, threads: list[Thread]) -> str:
        return " | ".join(dict.fromkeys(" ".join(self._rest(thread)) or '""' for thread in threads))

    def _rest(self, thread: Thread) -> Iterator[str]:
        position, done, entry = thread
        if position == END:
            return
        yield from self._items(position)
        yield from self._rounds(self._automaton.owners[position], done + 1)
        if any(caller[0] != END for caller in entry.callers):
            yield self._rules.name(entry)

    def _items(self, position: int) -> Iterator[str]:
        """From a position to the end of its alternative."""
        steps = self._automaton.steps
        for step in steps[position : steps.index(None, position)]:
            assert step is not None and not isinstance(step, Token)
            yield from self._rounds(step, 0) if isinstance(step, int) else [lexer.write_class(step)]

    def _rounds(self, index: int, done: int) -> Iterator[str]:
        """What is left of a rule after `done` rounds."""
        rule = self._automaton.rules[index]
        least, most = max(rule.least - done, 0), "" if rule.most is None else rule.most - done
        if most != 0:
            yield self._rules.name(index) + ("" if least == most == 1 else f"{{{least},{most}}}")
