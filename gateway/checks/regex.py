"""Reads ECMA-262 regular expressions as they are written: a schema's patterns, and a grammar's triggers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from gateway.checks import charsets
from gateway.checks.charsets import Charset

MAX_NESTING = 50
SHORTHANDS = {"d": charsets.DIGIT, "w": charsets.WORD, "s": charsets.SPACE}

_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|x{_HEX}{{2}}|u{_HEX}{{4}}|u\{{{_HEX}{{1,6}}\}}"
    r"|[pP]\{[\w=]+\}|c[A-Za-z]|[0-3][0-7]{0,2}|[4-7][0-7]?|.)"
)
ESCAPE = re.compile(_ESCAPE, re.DOTALL)
BACKREFERENCE = re.compile(r"\\(?:[1-9][0-9]*|k<[^>]*>)")
WORD = re.compile(
    rf"""(?P<count>(?:[*+?]|\{{[0-9]+(?:,[0-9]*)?\}})\??)
      | (?P<group>\((?:\?(?:<?[=!]|<[^>]*>|[a-z-]*:)?)?)
      | (?P<mark>[|)^$]|\\[bB]|{BACKREFERENCE.pattern})
      | (?P<atom>\[(?:[^\]\\]|\\.)*+\]|{_ESCAPE}|\{{,|.)""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_SIGNS = {"*": (0, inf), "+": (1, inf), "?": (0, 1)}
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "b": "\b"}
_STRAYS = {
    "[": "a [ is never closed",
    "\\": "it ends in a backslash",
    "{,": "write {0,n} for {,n}",
    "(?": "groups such as (?i) and (?P<name>) belong to other dialects",
}


class InvalidPattern(Exception):
    """The pattern is malformed. The argument says why."""


class TooComplex(Exception):
    """A pattern is past a limit on its size, or on the work that it causes."""


@dataclass(slots=True)
class Term:
    """An atom, an assertion, a back reference or a group, with its quantifier."""

    word: str  # of a group, how it opens
    branches: list[list["Term"]]  # none unless it is a group
    count: str = ""

    @property
    def bounds(self) -> tuple[int, float]:
        if self.count[0] in _SIGNS:
            return _SIGNS[self.count[0]]
        numbers = self.count.strip("{}?").split(",")
        return int(numbers[0]), int(numbers[-1]) if numbers[-1] else inf


def read(source: str) -> Term:
    """The whole pattern, as a group that does not capture."""
    groups = [Term("(?:", [[]])]
    for match in WORD.finditer(source):
        word, terms = match[0], groups[-1].branches[-1]
        if word in _STRAYS:
            raise InvalidPattern(_STRAYS[word])
        if match["count"]:
            if not terms or terms[-1].count:
                raise InvalidPattern("a quantifier has nothing to repeat")
            terms[-1].count = word
        elif match["group"]:
            if len(groups) > MAX_NESTING:
                raise TooComplex(f"groups nest over {MAX_NESTING} deep")
            groups.append(Term(word, [[]]))
            terms.append(groups[-1])
        elif word == "|":
            groups[-1].branches.append([])
        elif word != ")":
            terms.append(Term(word, []))
        elif len(groups) > 1:
            groups.pop()
        else:
            raise InvalidPattern("a ')' closes nothing")
    if len(groups) > 1:
        raise InvalidPattern("a '(' is never closed")
    return groups[0]


def members(atom: str) -> list[tuple[str, str]]:
    """Each range of a class, as it is written. One that is a single character or escape has no end."""
    return _MEMBER.findall(atom[1:-1].removeprefix("^")) if atom[0] == "[" else [(atom, "")]


def is_shorthand(word: str) -> bool:
    """Whether it stands for a set of characters. A dash beside one, as in [\\w-.], is itself."""
    return len(word) > 1 and word[1] in "dwspDWSP"


def characters(atom: str, shorthands: Mapping[str, Charset] = SHORTHANDS) -> Charset:
    """What a character, an escape or a class matches."""
    spans: list[tuple[int, int]] = []
    for first, last in members(atom):
        low, high = member(first, shorthands), member(last, shorthands)
        if not last:
            spans += low
        elif is_shorthand(first) or is_shorthand(last):
            spans += [*low, *high, *charsets.of("-")]
        elif low > high:
            raise InvalidPattern("a range of characters is reversed")
        else:
            spans.append((low[0][0], high[0][0]))
    return charsets.complement(charsets.union(spans)) if atom[:2] == "[^" else charsets.union(spans)


def member(word: str, shorthands: Mapping[str, Charset] = SHORTHANDS) -> Charset:
    if len(word) < 2:
        return charsets.of(word)
    letter = word[1]
    if word[1:3].lower() == "p{" or letter.lower() in shorthands:
        found = shorthands.get(letter.lower()) or charsets.unicode_property(word[3:-1])
        return found if letter.islower() else charsets.complement(found)
    if len(word) > 2 or letter in "01234567":
        return charsets.of(_numeric_escape(word))
    if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
        raise InvalidPattern(f"{word} is no escape (the anchors are ^ and $)")
    return charsets.of(_CONTROLS.get(letter, letter))


def _numeric_escape(word: str) -> str:
    if word.count("\\u") == 2:  # a surrogate pair
        return bytes.fromhex(word.replace("\\u", "")).decode("utf-16-be")
    if word[1] == "c":
        return chr(ord(word[2]) % 32)
    code = int(word[1:], 8) if word[1].isdigit() else int(word[2:].strip("{}"), 16)
    if code > charsets.LAST:
        raise InvalidPattern("an escape names no code point")
    return chr(code)
