"""Reads the regular expressions of std::regex into GBNF, so that the same analysis applies to them."""

import re
from functools import reduce
from itertools import chain
from math import inf
from typing import NamedTuple

from gateway.checks import charsets, regex
from gateway.checks.charsets import Charset
from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.model import Ref
from gateway.checks.gbnf.outline import Outline
from gateway.checks.gbnf.parser import parse
from gateway.checks.regex import InvalidPattern, Term
from gateway.core.errors import GatewayError

_MAX_SAMPLES = 64
_MAX_SAMPLE_LENGTH = 2000
_MAX_OPEN_LOOPS = 2  # each loop whose end is in doubt multiplies the time by the length of the text
_MAX_CHOICES = 4096  # ways through the other choices

_KNOWN_ESCAPE = re.compile(r"\\(?:x..|u00[0-7].|[tnvfrdswDSW\W_])")
_SHORTHANDS = regex.SHORTHANDS | {"s": ((9, 13), (32, 32))}
_LIKELY: Charset = ((10, 10), (32, 126))  # samples are drawn from these where they can be


class Sample(NamedTuple):
    text: str
    capture: int | None = None  # where the first group that captured something starts

    def followed_by(self, other: "Sample") -> "Sample":
        later = None if other.capture is None else len(self.text) + other.capture
        return Sample(self.text + other.text, later if self.capture is None else self.capture)


class Pattern(NamedTuple):
    gbnf: str
    samples: list[Sample]  # some of the texts that it matches, the plainest first
    states: int = 1


_NOTHING = Pattern("()", [Sample("")])


def read_pattern(term: Term) -> Pattern:
    """Raises InvalidPattern for what std::regex rejects, and for back references and named classes."""
    if term.word in ("^", "$", r"\b", r"\B"):
        if term.count:
            raise InvalidPattern("a quantifier has nothing to repeat")
        return Pattern("", _NOTHING.samples, 0)
    part = _group(term) if term.branches else _atom(term.word)
    return _repeat(part, *term.bounds) if term.count else part


def backtracks(pattern: Pattern) -> bool:
    """Whether a backtracking matcher may take over quadratic time. It errs towards yes."""
    try:
        outline = Outline(parse(f"root ::= {pattern.gbnf}"))
    except GatewayError:
        return True
    rules = outline.rules
    calls = [{item.rule for item in chain(*rule.alternatives) if type(item) is Ref} for rule in rules]
    looped = {index for index, rule in enumerate(rules) if rule.repeats}
    for index in outline.reachable:  # callers come first
        if rules[index].repeats and outline.is_nullable(rules[index].alternatives[0]):
            return True
        if index in looped:
            looped |= calls[index]
    unbounded: set[int] = set()
    for index in reversed(outline.reachable):
        if (rules[index].repeats and rules[index].least != rules[index].most) or calls[index] & unbounded:
            unbounded.add(index)

    loops, ways = 0, 1
    for index in outline.reachable:
        if sum(map(outline.is_nullable, rules[index].alternatives)) + (rules[index].least == 0) > 1:
            ways *= 2
            if index in looped:
                return True
    for index in outline.forks:
        ways *= len(rules[index].alternatives)
    for overlap in outline.overlaps:
        item = rules[overlap.rule].alternatives[overlap.alternative][overlap.place]
        if type(item) is Ref and item.rule in unbounded:
            loops += 1
        else:
            ways *= 2
    in_doubt = {*outline.forks, *(overlap.rule for overlap in outline.overlaps)}
    return bool(in_doubt & looped) or loops > _MAX_OPEN_LOOPS or ways > _MAX_CHOICES


def _group(group: Term) -> Pattern:
    if group.word not in ("(", "(?:", "(?=", "(?!"):
        raise InvalidPattern("std::regex has no lookbehind, named groups or flags")
    options = [reduce(_join, map(read_pattern, terms), _NOTHING) for terms in group.branches]
    gbnf = f"({' | '.join(option.gbnf for option in options)})"
    states = sum(option.states for option in options)
    if group.word in ("(?=", "(?!"):  # a lookahead costs what an optional group does, and adds no text
        return Pattern(f"{gbnf}?", _NOTHING.samples, states)
    samples = [option.samples[0] for option in options]
    samples += [sample for option in options for sample in option.samples[1:]]
    if group.word == "(":
        samples = [Sample(text, 0 if text else None) for text, _ in samples]
    return Pattern(gbnf, samples[:_MAX_SAMPLES], states)


def _atom(word: str) -> Pattern:
    if word == "{":
        raise InvalidPattern("a count is unfinished")
    if re.search(r"\[[:.=]", word[1:]):
        raise InvalidPattern("named classes such as [:alpha:] are not supported; list the characters")
    for escape in regex.ESCAPE.findall(word):
        if not _KNOWN_ESCAPE.fullmatch(escape):
            raise InvalidPattern(f"the escape {escape} is not supported; write the character itself")
    for first, last in regex.members(word):  # std::regex compares bytes
        if last and (any(map(regex.is_shorthand, (first, last))) or regex.member(last)[0][0] > 127):
            raise InvalidPattern(f"the range {first}-{last} must run between two ASCII characters")
    ranges = regex.characters(r"[^\n\r]" if word == "." else word, _SHORTHANDS)
    if not ranges:
        raise InvalidPattern("a class matches nothing")
    likely = charsets.intersect(ranges, _LIKELY) or ranges
    codes = dict.fromkeys(code for span in reversed(likely) for code in span)
    return Pattern(lexer.write_class(ranges), [Sample(chr(code)) for code in codes])


def _repeat(part: Pattern, least: int, most: float) -> Pattern:
    if most < least:
        raise InvalidPattern("a count runs backwards")
    rounds = (least, least + 1) if most != least else (least,)
    samples = [
        Sample((text * min(times, _MAX_SAMPLE_LENGTH))[:_MAX_SAMPLE_LENGTH], capture if times else None)
        for times in rounds
        for text, capture in part.samples
    ]
    gbnf = f"({part.gbnf}){{{least},{'' if most == inf else most}}}"
    copies = 1 + (least if most == inf else int(most))
    return Pattern(gbnf, list(dict.fromkeys(samples))[:_MAX_SAMPLES], part.states * copies)


def _join(left: Pattern, right: Pattern) -> Pattern:
    """Varies one side at a time, which covers every choice without multiplying them."""
    pairs = [(left.samples[0], sample) for sample in right.samples]
    pairs += [(sample, right.samples[0]) for sample in left.samples[1:]]
    samples = [first.followed_by(second) for first, second in pairs[:_MAX_SAMPLES]]
    return Pattern(f"{left.gbnf} {right.gbnf}", samples, left.states + right.states)
