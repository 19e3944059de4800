"""A parsed grammar, and the errors that point into its text."""

from dataclasses import dataclass
from typing import NamedTuple

from gateway.checks.charsets import Charset
from gateway.core.errors import Code, GatewayError

_EXCERPT = 60  # characters shown on each side of the caret

# A grammar at the size limit has half a million items, and a frozen one takes twice as long to make.
# `at` is an offset into the grammar's text.


@dataclass(slots=True)
class Literal:
    at: int
    text: str


@dataclass(slots=True)
class Chars:
    at: int
    ranges: Charset


class Token(NamedTuple):
    at: int
    token: int | str  # an id, or a name with its angle brackets
    negated: bool


@dataclass(slots=True)
class Ref:
    at: int
    rule: int


Item = Literal | Chars | Token | Ref


@dataclass(slots=True)
class Rule:
    """A choice, made `least` to `most` times. A group or a repetition is a rule named after its owner."""

    at: int
    name: str
    alternatives: list[list[Item]]
    least: int = 1
    most: int | None = 1

    @property
    def repeats(self) -> bool:
        return self.most is None or self.most > 1


class Flaw(NamedTuple):
    at: int
    problem: str


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    rules: list[Rule]
    root: int
    doubts: list[Flaw]  # syntax that some builds of llama.cpp take and others reject


def invalid(text: str, at: int, problem: str) -> GatewayError:
    return _located(Code.INVALID_GRAMMAR, "Invalid grammar", text, at, problem)


def unsafe(text: str, rule: str, at: int, problem: str) -> GatewayError:
    name = rule[:_EXCERPT]
    error = _located(Code.UNSAFE_GRAMMAR, f"Unsafe grammar in rule '{name}'", text, at, problem)
    return error.with_details(rule=name)


def _located(code: Code, title: str, text: str, at: int, problem: str) -> GatewayError:
    start = text.rfind("\n", 0, at) + 1
    line, column = text.count("\n", 0, start) + 1, at - start + 1
    before = _shown(text[max(start, at - _EXCERPT) : at])
    after = _shown(text[at : at + _EXCERPT].partition("\n")[0])
    caret = " " * len(before) + "^"
    message = f"{title} at line {line}, column {column}: {problem}\n  {before}{after}\n  {caret}"
    return GatewayError(code, message, param="grammar", line=line, column=column)


def _shown(source: str) -> str:
    """One printable character for each, so that the caret lines up and a terminal is safe."""
    return "".join(char if char.isprintable() else "\ufffd" for char in source.replace("\t", " "))
