"""Reads the regular expressions of std::regex into GBNF, so that the same analysis applies to them."""

import re
from collections import deque
from itertools import chain
from typing import NamedTuple

from gateway.checks.charsets import DIGIT, WORD, Charset, complement, intersect, union
from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.model import Ref
from gateway.checks.gbnf.outline import Outline
from gateway.checks.gbnf.parser import parse
from gateway.core.errors import GatewayError

_MAX_NESTING = 50
_MAX_SAMPLES = 64
_MAX_SAMPLE_LENGTH = 2000
_MAX_OPEN_LOOPS = 2  # each loop whose end is in doubt multiplies the time by the length of the text
_MAX_CHOICES = 4096  # ways through the other choices

_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u00[0-7][0-9a-fA-F]|.)"
_WORD = re.compile(
    rf"\[(?:[^\]\\]|\\.)*\]|\(\?.?|(?:[*+?]|\{{[0-9]+(?:,[0-9]*)?\}})\??|{_ESCAPE}|.", re.DOTALL
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_COUNT = re.compile(r"([*+?])|\{([0-9]+)(,?)([0-9]*)\}")
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_CLASSES: dict[str, Charset] = {"d": DIGIT, "s": ((9, 13), (32, 32)), "w": WORD}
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


def read_pattern(pattern: str) -> Pattern:
    """Raises ValueError for what std::regex rejects, and for back references and named classes."""
    words = deque(_WORD.findall(pattern))
    whole = _choice(words, depth=0)
    if words:
        raise ValueError("a ')' closes nothing")
    return whole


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


def _choice(words: deque[str], depth: int) -> Pattern:
    if depth > _MAX_NESTING:
        raise ValueError(f"groups nest over {_MAX_NESTING} deep")
    options = [_NOTHING]
    while words and words[0] != ")":
        word = words.popleft()
        if word == "|":
            options.append(_NOTHING)
        elif word not in ("^", "$", r"\b", r"\B"):
            part = _atom(word, words, depth)
            if words and (count := _COUNT.match(words[0])):
                words.popleft()
                part = _repeat(part, count)
            options[-1] = _join(options[-1], part)
    samples = [option.samples[0] for option in options]
    samples += [sample for option in options for sample in option.samples[1:]]
    gbnf = " | ".join(option.gbnf for option in options)
    return Pattern(f"({gbnf})", samples[:_MAX_SAMPLES], sum(option.states for option in options))


def _atom(word: str, words: deque[str], depth: int) -> Pattern:
    if word in ("(", "(?:", "(?=", "(?!"):
        inner = _choice(words, depth + 1)
        if not words:
            raise ValueError("a '(' is never closed")
        words.popleft()
        if word == "(":
            return inner._replace(samples=[Sample(text, 0 if text else None) for text, _ in inner.samples])
        # A lookahead costs what an optional group does, and adds no text.
        return inner if word == "(?:" else Pattern(f"{inner.gbnf}?", _NOTHING.samples, inner.states)
    if word.startswith("(?"):
        raise ValueError("std::regex has no lookbehind, named groups or flags")
    if word in ("[", "{", "\\") or _COUNT.match(word):
        raise ValueError(f"{word!r} is unfinished, or has nothing to repeat")
    if word == ".":
        ranges = complement(((10, 10), (13, 13)))
    else:
        ranges = _class(word) if word[0] == "[" else _member(word)
    if not ranges:
        raise ValueError("a class matches nothing")
    likely = intersect(ranges, _LIKELY) or ranges
    codes = dict.fromkeys(code for span in reversed(likely) for code in span)
    return Pattern(lexer.write_class(ranges), [Sample(chr(code)) for code in codes])


def _class(word: str) -> Charset:
    if re.search(r"\[[:.=]", word[1:]):
        raise ValueError("named classes such as [:alpha:] are not supported; list the characters")
    negated = word[1] == "^"
    spans: list[tuple[int, int]] = []
    for first, last in _MEMBER.findall(word[1 + negated : -1]):
        if not last:
            spans += _member(first)
            continue
        low, high = _member(first), _member(last)
        # std::regex compares bytes, so a range holds ASCII only.
        if not low[0][0] == low[-1][1] <= high[0][0] == high[-1][1] < 128:
            raise ValueError(f"the range {first}-{last} must run upwards between two ASCII characters")
        spans.append((low[0][0], high[0][0]))
    return complement(union(spans)) if negated else union(spans)


def _member(word: str) -> Charset:
    letter = word[-1]
    if len(word) > 2:
        code = int(word[2:], 16)
    elif len(word) == 1 or not letter.isalnum():
        code = ord(letter)
    elif letter in _CONTROLS:
        code = _CONTROLS[letter]
    elif ranges := _CLASSES.get(letter.lower()):
        return ranges if letter.islower() else complement(ranges)
    else:
        raise ValueError(f"the escape {word} is not supported; write the character itself")
    return ((code, code),)


def _repeat(part: Pattern, count: re.Match[str]) -> Pattern:
    sign, low, comma, high = count.groups()
    least, most = _SIGNS[sign] if sign else (int(low), int(high or low) if high or not comma else None)
    if most is not None and most < least:
        raise ValueError("a count runs backwards")
    rounds = (least, least + 1) if most != least else (least,)
    samples = [
        Sample((text * min(times, _MAX_SAMPLE_LENGTH))[:_MAX_SAMPLE_LENGTH], capture if times else None)
        for times in rounds
        for text, capture in part.samples
    ]
    gbnf = f"({part.gbnf}){{{least},{'' if most is None else most}}}"
    return Pattern(gbnf, list(dict.fromkeys(samples))[:_MAX_SAMPLES], part.states * (1 + (most or least)))


def _join(left: Pattern, right: Pattern) -> Pattern:
    """Varies one side at a time, which covers every choice without multiplying them."""
    pairs = [(left.samples[0], sample) for sample in right.samples]
    pairs += [(sample, right.samples[0]) for sample in left.samples[1:]]
    samples = [first.followed_by(second) for first, second in pairs[:_MAX_SAMPLES]]
    return Pattern(f"{left.gbnf} {right.gbnf}", samples, left.states + right.states)
