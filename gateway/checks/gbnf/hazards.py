"""Refuses grammars that parse, but lead llama.cpp into a loop or into a state that no token continues."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from gateway.checks.charsets import Charset, intersect
from gateway.checks.gbnf.model import Chars, Item, Literal, Ref, Rule, Token, invalid, unsafe
from gateway.checks.gbnf.outline import SEAM, Outline

MAX_CALL_DEPTH = 2500  # llama.cpp recurses, and copies its stack, for each rule that opens with a rule
MAX_TOKENS = 64  # each costs a question to the backend

# NUL ends a token's text, and UTF-8 has no surrogates.
_WRITABLE: Charset = ((1, 0xD7FF), (0xE000, 0x10FFFF))
# Every vocabulary has the bytes for these. Those for control characters and far planes are often left out.
_COMMON: Charset = ((9, 10), (0x20, 0x7E), (0x80, 0xD7FF), (0xE000, 0x3FFFF))
_UNCOMMON = re.compile("[^\t\n\x20-\x7e\x80-\ud7ff\ue000-\U0003ffff]")
_PLANE_GROUP = 0x40000  # code points that share the first of four bytes

RareTerminal = tuple[Item, Rule, bool]  # and whether root leads to it


@dataclass(frozen=True, slots=True)
class Questions:
    """The tokens and characters of a grammar that must be looked up in the model's vocabulary."""

    tokens: Mapping[int | str, bool]  # and whether the model has to produce it
    characters: frozenset[str]


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What is known of the model's vocabulary: its size, and the answers to `Questions`."""

    size: int | None = None
    ids: Mapping[str, int] = field(default_factory=dict)  # of the names that are one token
    lacks: frozenset[int | str] = frozenset()  # token ids and characters that it cannot produce


def check_structure(outline: Outline) -> None:
    """The hazards that hold for every model. `Outline` itself has found left recursion."""
    text, rules = outline.grammar.text, outline.rules
    depths = [0] * len(rules)
    for index in outline.order:
        rule = rules[index]
        if rule.most is None and outline.is_nullable(rule.alternatives[0]):
            problem = "this repeats without limit and can be empty, so it can loop without matching text."
            raise unsafe(text, rule.name, rule.at, f"{problem} Make the repeated part match something.")
        calls = outline.leading_calls[index]
        depths[index] = 1 + max(map(depths.__getitem__, calls)) if calls else 1
        if depths[index] > MAX_CALL_DEPTH:
            problem = f"over {MAX_CALL_DEPTH} rules open with one another. Inline some of them."
            raise unsafe(text, rule.name, rule.at, problem)

    if endless := outline.endless():
        rule = rules[endless[-1]]  # the deepest, since its callers only inherit the fault
        problem = "it can never finish, because every alternative recurses. Add one that does not."
        raise unsafe(text, rule.name, rule.at, problem)

    for overlap in outline.overlaps:
        if overlap.mask & SEAM:
            rule = rules[overlap.rule]
            problem = (
                "a negated token can come right after this text. llama.cpp then admits a token that spans"
                " both, and aborts on it. Put a token before the negated one, or use a character class."
            )
            raise unsafe(text, rule.name, rule.alternatives[overlap.alternative][overlap.place].at, problem)


def rare_terminals(outline: Outline) -> Iterator[RareTerminal]:
    """The tokens, and the text with a character that some vocabularies lack, nearest to root first."""
    reached = dict.fromkeys(outline.reachable)
    for index in reached | dict.fromkeys(range(len(outline.rules))):
        for item in chain(*outline.rules[index].alternatives):
            if type(item) is Token or (type(item) is not Ref and index in reached and _uncommon_needs(item)):
                yield item, outline.rules[index], index in reached


def questions(text: str, terminals: list[RareTerminal]) -> Questions:
    tokens: dict[int | str, bool] = {}
    characters: set[str] = set()
    for item, rule, reached in terminals:
        if type(item) is Token:  # llama.cpp resolves names in unused rules too
            tokens[item.token] = tokens.get(item.token, False) or (reached and not item.negated)
            if len(tokens) > MAX_TOKENS:
                problem = f"over {MAX_TOKENS} different tokens are named. Write some as strings."
                raise unsafe(text, rule.name, item.at, problem)
        else:
            characters.update(*_uncommon_needs(item))
    return Questions(tokens, frozenset(characters))


def check_terminals(text: str, terminals: list[RareTerminal], vocabulary: Vocabulary) -> None:
    """Refuses a terminal that no token matches: llama.cpp aborts when it gets there."""
    for item, rule, reached in terminals:
        if type(item) is Token and isinstance(item.token, str) and item.token not in vocabulary.ids:
            problem = "this is not one token of the model. To match it as text, put it in double quotes."
            raise invalid(text, item.at, problem)
        fault = _token_fault(item, vocabulary) if type(item) is Token else _text_fault(item, vocabulary)
        if fault and reached:
            raise unsafe(text, rule.name, item.at, fault)


def _token_fault(item: Token, vocabulary: Vocabulary) -> str | None:
    token = vocabulary.ids[item.token] if isinstance(item.token, str) else item.token
    size = vocabulary.size or 2**31
    if token >= size:
        return f"token {token} is outside the vocabulary. Use an id below {size}."
    if token in vocabulary.lacks and not item.negated:
        return (
            f"a grammar can never produce token {token}: it ends generation, or is not whole text."
            " Remove it; generation ends by itself where the grammar does."
        )
    return None


def _text_fault(item: Item, vocabulary: Vocabulary) -> str | None:
    for choices in _uncommon_needs(item):
        if not choices:
            return (
                "no token can match this. Look for a range that runs backwards, a class that excludes"
                " everything, NUL, a surrogate, or a code point past U+10FFFF."
            )
        if choices <= vocabulary.lacks:
            return "the model's vocabulary has no token for a character that this needs. Remove it."
    return None


def _uncommon_needs(item: Item) -> list[set[str]]:
    """For each character of the item that may be out of a model's reach, the ones that would do."""
    if type(item) is Literal:
        if item.text.isascii() and item.text.isprintable():
            return []
        return [_stand_ins(((code, code),)) for code in map(ord, set(_UNCOMMON.findall(item.text)))]
    if type(item) is Chars and not intersect(item.ranges, _COMMON):
        return [_stand_ins(item.ranges)]
    return []


def _stand_ins(ranges: Charset) -> set[str]:
    """One character for each first byte."""
    found: set[str] = set()
    for low, high in intersect(ranges, _WRITABLE):
        step = 1 if low < 0x80 else _PLANE_GROUP
        found.update(map(chr, range(low - low % step, high + 1, step)))
    return found
