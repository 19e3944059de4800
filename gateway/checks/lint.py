"""Warnings about a valid grammar or schema that probably does not mean what its author thinks."""

import difflib
from collections.abc import Iterator
from itertools import islice, pairwise

from gateway.checks.gbnf import lexer
from gateway.checks.graphs import breadth_first
from gateway.checks.schema.branches import ASSERTIONS
from gateway.checks.schema.document import parse_json
from gateway.checks.schema.references import HOLDERS, REFERENCES, Place, pointer_to
from gateway.core.types import Json

MOST = 20
_KEYWORDS = HOLDERS.union(
    REFERENCES,
    ASSERTIONS,
    ("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$comment"),
    ("title", "description", "default", "examples", "example"),
)
_BY_LOWER_CASE = {keyword.lower(): keyword for keyword in _KEYWORDS}


def warnings(grammar: str | None, schema: bytes | None) -> list[Json]:
    """Each has a `message`, and a `line` and `column` or a `pointer`."""
    return list(islice(_redefined(lexer.clean(grammar)) if grammar else _misspelt(schema or b"{}"), MOST))


def _redefined(text: str) -> Iterator[Json]:
    defined = set()
    for word, following in pairwise(lexer.WORD.finditer(text)):
        if following["mark"] != "::=":
            continue
        if (name := word["name"]) in defined:
            at = word.start("name")
            message = f"rule '{name[:60]}' is defined again, and only the last counts. Join them with '|'."
            line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
            yield {"message": message, "line": line, "column": column}
        defined.add(name)


def _misspelt(schema: bytes) -> Iterator[Json]:
    """A schema may have keywords of its author's own, so only those near a real one are named."""
    root = Place(parse_json(schema.decode()))
    for place in breadth_first([root], lambda each: (member for _, member in each.subschemas())):
        for word in (each for each in place.keywords if each not in _KEYWORDS and each[:2] != "x-"):
            for near in difflib.get_close_matches(word[:60].lower(), _BY_LOWER_CASE, n=1, cutoff=0.75):
                message = (
                    f"'{word[:60]}' is no keyword, and is ignored. Did you mean '{_BY_LOWER_CASE[near]}'?"
                )
                yield {"message": message, "pointer": place.pointer + pointer_to(word)}
