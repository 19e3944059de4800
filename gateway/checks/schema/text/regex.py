"""Reads ECMA-262 patterns: whether one is valid, its tree, and a spelling that the validator accepts."""

import re
from dataclasses import dataclass
from functools import lru_cache
from math import inf

import regress

from gateway.checks import charsets
from gateway.checks.charsets import Charset
from gateway.checks.schema.text import expressions as ex
from gateway.checks.schema.text.expressions import Node, TooComplex

MAX_LENGTH = 20_000
MAX_NESTING = 50
MAX_PROPERTIES = 16  # Each \p{...} stands for hundreds of ranges.

_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]+)(,([0-9]*))?\})\??")
_GROUP = re.compile(r"\((?:\?(?:(?P<look><?[=!])|<[^>]*>|(?P<flags>[a-z-]*):))?")
_BACKREFERENCE = re.compile(r"\\(?:[1-9][0-9]*|k<[^>]*>)")
_PROPERTY = re.compile(r"([pP])\{([\w=]+)\}")
_NUMERIC = re.compile(
    r"u(?P<high>[dD][89abAB][0-9a-fA-F]{2})\\u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})"
    r"|(?P<hex>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]{1,6}\})"
    r"|c(?P<control>[A-Za-z])|(?P<octal>[0-3][0-7]{0,2}|[4-7][0-7]?)"
)
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "b": "\b"}
_SHORTHANDS = {"d": charsets.DIGIT, "w": charsets.WORD, "s": charsets.SPACE}


class InvalidPattern(Exception):
    """Not ECMA-262. The argument says why."""


@dataclass(frozen=True)
class Regex:
    tree: Node
    exact: bool  # False when lookaround, a word boundary, a flag or a backreference made the tree wider.
    portable: str  # The same pattern without the legacy spellings that jsonschema-rs refuses or misreads.


@lru_cache(maxsize=128)
def parse(source: str) -> Regex:
    """Raises InvalidPattern, or TooComplex for one past the limits."""
    if len(source) > MAX_LENGTH:
        raise TooComplex
    # Ours goes first, as it bounds the nesting before native code recurses into it.
    parser = _RegexParser(source)
    try:
        tree = parser.alternatives(0)
        portable = parser.portable()
        regress.Regex(portable, "u")
    except regress.RegressError as error:
        raise InvalidPattern(str(error).lower()) from None
    return Regex(tree, parser.exact, portable)


def _spell(members: Charset) -> str:
    def point(code: int) -> str:
        return f"\\u{code:04X}" if code <= 0xFFFF else chr(code)

    spans = charsets.minus(members, charsets.SURROGATES)
    return "[" + ("".join(f"{point(low)}-{point(high)}" for low, high in spans) or r"^\s\S") + "]"


class _RegexParser:
    def __init__(self, source: str) -> None:
        self.source = source
        self.at = 0
        self.exact = True
        self.legacy = False  # Whether the atom being read needs another spelling.
        self.properties = 0
        self.edits: list[tuple[int, int, str]] = []

    def portable(self) -> str:
        pieces, done = [], 0
        for start, end, text in self.edits:
            pieces += [self.source[done:start], text]
            done = end
        return "".join(pieces) + self.source[done:]

    def peek(self) -> str:
        return self.source[self.at : self.at + 1]

    def take(self, text: str) -> bool:
        found = self.source.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def match(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self.source, self.at):
            self.at = found.end()
        return found

    def next(self, missing: str) -> str:
        if not (character := self.peek()):
            raise InvalidPattern(missing)
        self.at += 1
        return character

    def alternatives(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise TooComplex
        branches: list[list[Node]] = [[]]
        while self.peek() not in ("", ")"):
            if self.take("|"):
                branches.append([])
            else:
                branches[-1].append(self.quantified(self.atom(depth)))
        if self.take(")") != (depth > 0):
            raise InvalidPattern("its parentheses are unbalanced")
        return ex.choice(map(ex.sequence, branches))

    def quantified(self, atom: Node) -> Node:
        if not (found := self.match(_QUANTIFIER)):
            return atom
        sign, least, comma, most = found.groups()
        if sign:
            return ex.repeat(atom, int(sign == "+"), 1 if sign == "?" else inf)
        if max(len(least), len(most or "")) > 9:
            raise TooComplex
        return ex.repeat(atom, int(least), (int(most) if most else inf) if comma else int(least))

    def atom(self, depth: int) -> Node:
        if self.match(_QUANTIFIER):
            raise InvalidPattern("a quantifier has nothing to repeat")
        if self.source.startswith("{,", self.at):
            raise InvalidPattern("write {0,n} for {,n}")
        if self.take("(?:)"):  # The validator's engine refuses to repeat this.
            self.edits.append((self.at - 4, self.at, "(?:a{0})"))
            return ex.EMPTY
        if group := self.match(_GROUP):
            if self.peek() == "?":
                raise InvalidPattern("groups such as (?i) and (?P<name>) belong to other dialects")
            inner = self.alternatives(depth + 1)
            self.exact &= not (group["look"] or group["flags"])
            return ex.EMPTY if group["look"] else ex.ANY_TEXT if group["flags"] else inner
        if self.take("^"):
            return ex.START
        if self.take("$"):
            return ex.END
        if self.take("\\b") or self.take("\\B"):
            self.exact = False
            return ex.EMPTY
        if self.match(_BACKREFERENCE):
            self.exact = False
            return ex.ANY_TEXT
        if self.take("."):
            return ex.chars(charsets.DOT)
        start, self.legacy = self.at, self.peek() in "{}]"
        members = self.bracket() if self.take("[") else self.member()
        if self.legacy:
            self.edits.append((start, self.at, _spell(members)))
        return ex.chars(members)

    def bracket(self) -> Charset:
        start, negated = self.at, self.take("^")
        spans: list[tuple[int, int]] = []
        while not self.take("]"):
            low = self.member()
            if self.source.startswith("-]", self.at) or not self.take("-"):
                spans += low
                continue
            high = self.member()
            if any(len(end) != 1 or end[0][0] != end[0][1] for end in (low, high)):
                self.legacy = True  # As in [\w-.], where the dash is itself.
                spans += [*low, *high, *charsets.of("-")]
            elif low > high:
                raise InvalidPattern("a range of characters is reversed")
            else:
                spans.append((low[0][0], high[0][0]))
        # Rust reads these as operations on sets.
        body = self.source[start : self.at]
        self.legacy |= not spans or any(sign in body for sign in ("[", "&&", "--", "~~"))
        members = charsets.union(spans)
        return charsets.complement(members) if negated else members

    def member(self) -> Charset:
        character = self.next("a [ is never closed")
        if character != "\\":
            return charsets.of(character)
        if found := self.match(_PROPERTY):
            self.properties += 1
            if self.properties > MAX_PROPERTIES:
                raise TooComplex
            members = charsets.unicode_property(found[2])
            return members if found[1] == "p" else charsets.complement(members)
        if found := self.match(_NUMERIC):
            self.legacy = True
            return charsets.of(_numeric_escape(found))
        character = self.next("it ends in a backslash")
        if character in "dws":
            return _SHORTHANDS[character]
        if character in "DWS":
            return charsets.complement(_SHORTHANDS[character.lower()])
        if character.isascii() and character.isalnum() and character not in _CONTROLS:
            raise InvalidPattern(f"\\{character} is no escape (the anchors are ^ and $)")
        self.legacy |= character not in "^$\\.*+?()[]{}|/tnr"
        return charsets.of(_CONTROLS.get(character, character))


def _numeric_escape(found: re.Match[str]) -> str:
    if found["high"]:
        return bytes.fromhex(found["high"] + found["low"]).decode("utf-16-be")
    if found["control"]:
        return chr(ord(found["control"]) % 32)
    code = int(found["octal"], 8) if found["octal"] else int(found["hex"].strip("xu{}"), 16)
    if code > charsets.LAST:
        raise InvalidPattern("an escape names no code point")
    return chr(code)
