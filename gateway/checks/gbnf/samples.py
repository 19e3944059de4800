"""Tests sample strings against a grammar that may hold token terminals."""

from collections.abc import Mapping
from dataclasses import asdict

from gateway.checks.charsets import Charset, intersect, union
from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.matcher import Matcher
from gateway.checks.gbnf.parser import parse
from gateway.core.types import Json


def has_tokens(text: str) -> bool:
    return any(word[0] in "<!" for word in lexer.terminals(text))


def token_ids(text: str) -> set[int]:
    """The tokens that the grammar asks for by id."""
    return {lexer.read_number(word[2:-2]) for word in lexer.terminals(text) if word.startswith("<[")}


def alphabet(text: str) -> Charset:
    """The ASCII characters that a grammar uses; none if it has token terminals, and so speaks in tokens."""
    characters: set[str] = set()
    spans: list[tuple[int, int]] = []
    for word in lexer.terminals(text):
        if word[0] in "<!":
            return ()
        if word[0] == '"':
            characters.update(lexer.read_string(word))
        else:
            spans += lexer.read_class("[^]" if word == "." else word)
    spans += ((code, code) for code in map(ord, characters))
    return intersect(union(spans), ((0, 127),))


def spell_tokens(text: str, pieces: Mapping[int, str]) -> str:
    """The grammar with each token written as its text. A negated token stands for any text."""

    def spell(word: str) -> str:
        if word[0] == "!":
            return "(.+)"
        token = lexer.read_token(word)
        return f"({lexer.write_string(token if isinstance(token, str) else pieces.get(token, ''))})"

    return lexer.substitute(text, "token", spell)


def match_samples(text: str, samples: list[str]) -> list[Json]:
    mismatches = map(Matcher(parse(text)).mismatch, samples)
    return [{"valid": False} | asdict(each) if each else {"valid": True} for each in mismatches]
