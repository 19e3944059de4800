"""Enums and consts: which values meet the keywords beside them, and how the backend is told of each."""

import json
import re
from contextlib import suppress
from itertools import groupby
from os.path import commonprefix
from typing import Any

from gateway.checks.schema.branches import ASSERTIONS, Branch, Expander, identity
from gateway.checks.schema.drafts import compile_validator
from gateway.checks.schema.references import REFERENCES
from gateway.checks.schema.shapes import Conflict, Schema, Values
from gateway.checks.schema.text import expressions as ex
from gateway.checks.schema.text.expressions import Node
from gateway.checks.schema.text.spelling import spell

MAX_ENUM = 500  # The backend holds a parse stack for each value, and compares every pair of stacks.
MAX_TRIE_DEPTH = 20

_UNSAFE_TEXT = re.compile("[\U00040000-\U000dffff]")  # spelling.py says why
_REFERS = re.compile("|".join(re.escape(f'"{keyword}"') for keyword in REFERENCES))
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


def is_literal(text: str) -> bool:
    """Whether the text can stand in a grammar as it is."""
    return not _UNSAFE_TEXT.search(text)


def type_of(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return "integer" if whole else _TYPES.get(type(value), "null")


def values_form(expander: Expander, branch: Branch) -> Values | None:
    lists = expander.listings(branch)
    if not lists:
        return None
    expander.spend(sum(map(len, lists)) // 4)
    values = {identity(value): value for value in lists[0]}
    for others in lists[1:]:
        allowed = set(map(identity, others))
        values = {key: value for key, value in values.items() if key in allowed}
    types = expander.types(branch)
    fitting = [value for value in values.values() if types is None or type_of(value) in types]

    checks = []
    for part in branch:
        if ASSERTIONS.intersection(part.value) <= {"type", "enum", "const"}:
            continue
        keywords = [key for key in part.value if key in ASSERTIONS or key in ("then", "else")]
        check = {key: part.value[key] for key in keywords if key != "enum"}
        expander.spend(len(text := json.dumps(check)) // 16)
        if _REFERS.search(text):
            expander.relax((part,), *(key for key in check if key not in ("type", "const")))
        else:
            checks.append(check)
    if checks:
        validator = compile_validator({"allOf": checks}, expander.resolver.draft)
        fitting = list(filter(validator.is_valid, fitting))
    if not fitting:
        raise Conflict(
            "no value of its enum or const meets its other keywords" if lists[0] else "its enum is empty"
        )
    return Values(fitting)


def listed_names(expander: Expander, branch: Branch) -> dict[str, None] | None:
    """The only names that `propertyNames` allows, as an ordered set, or None if it gives no list."""
    if not (parts := expander.find(branch, "propertyNames")):
        return None
    choices = expander.all_of(part / "propertyNames" for part in parts)
    if any(expander.constants(choice) is None for choice in choices):
        return None
    names: dict[str, None] = {}
    for choice in choices:
        with suppress(Conflict):
            form = values_form(expander, choice)
            assert form is not None
            names |= {value: None for value in form.values if isinstance(value, str)}
    return names


def is_safe(value: Any) -> bool:
    """Whether the value can stand in a schema's enum. The converter takes any "$ref" for a reference."""
    if isinstance(value, dict):
        return "$ref" not in value and all(map(is_literal, value)) and all(map(is_safe, value.values()))
    if isinstance(value, list):
        return all(map(is_safe, value))
    return not isinstance(value, str) or is_literal(value)


def strings_pattern(strings: list[str]) -> Schema:
    """Strings with their common prefixes shared, so that few are in play at once."""
    return {"type": "string", "pattern": spell(_trie(sorted(strings), 0))}


def _trie(strings: list[str], depth: int) -> Node:
    if len(strings) == 1 or depth == MAX_TRIE_DEPTH:
        return ex.choice(map(ex.literal, strings))
    prefix = commonprefix([strings[0], strings[-1]])  # noqa: RUF071  # they are no paths
    groups = groupby((text[len(prefix) :] for text in strings), key=lambda rest: rest[:1])
    tails = [_trie(list(rests), depth + 1) for _, rests in groups]
    return ex.sequence([ex.literal(prefix), ex.choice(tails)])
