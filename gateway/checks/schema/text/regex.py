"""A schema's pattern: whether it is valid, its tree, and a spelling that the validator accepts."""

import re
from dataclasses import dataclass
from functools import lru_cache

import regress

from gateway.checks import charsets, regex
from gateway.checks.regex import InvalidPattern, Term, TooComplex
from gateway.checks.schema.text import expressions as ex
from gateway.checks.schema.text.expressions import Node

MAX_LENGTH = 20_000
MAX_PROPERTIES = 16  # Each \p{...} stands for hundreds of ranges.

_MARKS = {"^": ex.START, "$": ex.END, ".": ex.chars(charsets.DOT)}
_UNSEEN = (r"\b", r"\B", "(?=", "(?!", "(?<=", "(?<!")  # These match no text.
_UNKNOWN = re.compile(rf"{regex.BACKREFERENCE.pattern}|\(\?[a-z-]+:")  # These are taken to match any.
_PORTABLE_ESCAPES = r"^$\.*+?()[]{}|/tnrdwspDWSP"
_SET_OPERATIONS = re.compile(r"\[|&&|--|~~")  # To Rust, inside a class.


@dataclass(frozen=True)
class Regex:
    tree: Node
    exact: bool  # False when lookaround, a word boundary, a flag or a backreference made the tree wider.
    portable: str  # The same pattern without the legacy spellings that jsonschema-rs refuses or misreads.


@lru_cache(maxsize=128)
def parse(source: str) -> Regex:
    """Raises InvalidPattern, or TooComplex for one past the limits."""
    if len(source) > MAX_LENGTH or sum(e[1] in "pP" for e in regex.ESCAPE.findall(source)) > MAX_PROPERTIES:
        raise TooComplex
    try:
        tree = _tree(regex.read(source))  # Ours goes first, as it bounds the nesting for native code.
        portable = regex.WORD.sub(_portable, source)
        regress.Regex(portable, "u")
    except regress.RegressError as error:
        raise InvalidPattern(str(error).lower()) from None
    words = (match[0] for match in regex.WORD.finditer(source))
    return Regex(tree, not any(word in _UNSEEN or _UNKNOWN.match(word) for word in words), portable)


def _tree(term: Term) -> Node:
    # Even a group that is left out is read, for the faults in it.
    branches = [ex.sequence(list(map(_tree, terms))) for terms in term.branches]
    if term.word in _UNSEEN:
        node: Node = ex.EMPTY
    elif _UNKNOWN.match(term.word):
        node = ex.ANY_TEXT
    else:
        node = ex.choice(branches) if branches else _atom(term.word)
    if not term.count:
        return node
    if re.search("[0-9]{10}", term.count):
        raise TooComplex
    return ex.repeat(node, *term.bounds)


@lru_cache(maxsize=128)
def _atom(word: str) -> Node:
    return _MARKS.get(word) or ex.chars(regex.characters(word))


def _portable(match: re.Match[str]) -> str:
    if match.string.startswith("(?:)", match.start()):  # The validator's engine refuses to repeat this.
        return "(?:a{0}"
    if not (match["atom"] and _is_legacy(match[0])):
        return match[0]
    spans = charsets.minus(regex.characters(match[0]), charsets.SURROGATES)
    return "[" + ("".join(f"{_point(low)}-{_point(high)}" for low, high in spans) or r"^\s\S") + "]"


@lru_cache(maxsize=128)
def _is_legacy(atom: str) -> bool:
    return (
        atom in ("{", "}", "]", "[]", "[^]")
        or any(escape[1] not in _PORTABLE_ESCAPES for escape in regex.ESCAPE.findall(atom))
        or any(all(ends) and any(map(regex.is_shorthand, ends)) for ends in regex.members(atom))
        or bool(atom[0] == "[" and _SET_OPERATIONS.search(atom, 1))
    )


def _point(code: int) -> str:
    return f"\\u{code:04X}" if code <= 0xFFFF else chr(code)
