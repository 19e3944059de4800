"""The words of GBNF: how its text splits, and what its strings and classes stand for."""

import re
from collections.abc import Callable
from typing import Generic, TypeVar

from gateway.checks.charsets import LAST, Charset, complement, union

Source = TypeVar("Source")
BLANK = r"(?:[ \t\r\n]|\#[^\r\n]*+)*+"

# Every quantifier is possessive, so a word that never closes costs one pass.
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_CLASS = r"\[(?:[^\]\\]++|\\.)*+\]"
_TOKEN = r"!?<(?:\[[0-9]++\]|(?!\[)[^>]*+)>"
WORD = re.compile(
    rf"""[ \t]*+(?:\#[^\r\n]*+)?+(?:
        (?P<name>[a-zA-Z0-9-]++)
      | (?P<string>{_STRING})
      | (?P<chars>{_CLASS})
      | (?P<newline>[\r\n]{BLANK})
      | (?P<count>\{{{BLANK}(?P<least>[0-9]++){BLANK}(?:(?P<comma>,){BLANK}(?P<most>[0-9]*+){BLANK})?\}})
      | (?P<token>{_TOKEN})
      | (?P<mark>::=|.|\Z)
    )""",
    re.VERBOSE | re.DOTALL,
)
_TERMINAL = re.compile(rf"""[^"\[!<.#]*+(?:\#[^\r\n]*+|({_STRING}|{_CLASS}|{_TOKEN}|\.)|\Z)""", re.DOTALL)
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
ESCAPE = re.compile(_ESCAPE, re.DOTALL)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
SHORT_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}


def clean(text: str) -> str:
    """The text without what editors add: a byte order mark and CRLF line ends."""
    return text.lstrip("\ufeff").replace("\r\n", "\n")


def substitute(text: str, kind: str, replace: Callable[[str], str]) -> str:
    """A grammar that parses, with every word of one kind replaced."""
    return WORD.sub(lambda m: " " + replace(m[kind]) if m.lastgroup == kind else m[0], text)


def terminals(text: str) -> set[str]:
    """The strings, classes, tokens and dots of a grammar that parses, as they are written."""
    return set(_TERMINAL.findall(text)) - {""}


def read_token(word: str) -> int | str:
    """The id in `<[7]>`, or the name in `<think>`."""
    name = word.removeprefix("!")
    return read_number(name[2:-2]) if name[1] == "[" else name


def read_number(digits: str) -> int:
    """Twenty digits are past every limit, and Python refuses to read thousands."""
    return int(digits.lstrip("0")[:20] or "0")


def read_string(word: str) -> str:
    return ESCAPE.sub(_unescape, word[1:-1]) if "\\" in word else word[1:-1]


def _unescape(escape: re.Match[str]) -> str:
    """A code point past Unicode becomes a surrogate: no text holds either."""
    code = _code_point(escape[0])
    return chr(code if code <= LAST else 0xD800)


def read_class(word: str) -> Charset:
    negated = word[1] == "^"
    members = _MEMBER.findall(word[1 + negated : -1])
    spans = ((_code_point(low), min(_code_point(high or low), LAST)) for low, high in members)
    ranges = union((low, high) for low, high in spans if low <= high)
    return complement(ranges) if negated else ranges


def _code_point(member: str) -> int:
    if len(member) == 1:
        return ord(member)
    return ord(SHORT_ESCAPES[member[1]]) if len(member) == 2 else int(member[2:], 16)


def write_class(ranges: Charset) -> str:
    members = (_write(low) if low == high else f"{_write(low)}-{_write(high)}" for low, high in ranges)
    return f"[{''.join(members)}]"


def write_string(text: str) -> str:
    return f'"{"".join(_write(ord(char)) for char in text)}"'


def _write(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
    return f"\\U{code:08X}"


class RuleWriter(Generic[Source]):
    """Writes a generated grammar. Whatever is given a name gets a rule, whose text `body` supplies."""

    def __init__(self, body: Callable[[Source], str]) -> None:
        self._body, self._names, self._todo = body, dict[Source, str](), list[Source]()

    def name(self, source: Source) -> str:
        if source not in self._names:
            self._names[source] = f"r{len(self._names)}"
            self._todo.append(source)
        return self._names[source]

    def grammar(self, root: str) -> str:
        rules = (f"{self._names[each]} ::= {self._body(each)}\n" for each in self._todo)  # which grows
        return f"root ::= {root}\n" + "".join(rules)
