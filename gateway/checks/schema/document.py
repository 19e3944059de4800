"""Reads a user's schema: checks its JSON, keywords, references and patterns, and compiles its validator."""

import json
import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

import jsonschema_rs

from gateway.checks.regex import MAX_NESTING, InvalidPattern, TooComplex
from gateway.checks.schema import drafts
from gateway.checks.schema.limits import MAX_JSON_DEPTH, excerpt, invalid, unsupported
from gateway.checks.schema.references import BASE_URI, Place, Resolver, pointer_to
from gateway.checks.schema.text import regex

_PROPERTY = re.compile(r"\\[pP](?:[A-Z]|\{[\w^=:&! -]+\})")
_SURROGATE = re.compile("[\ud800-\udfff]|\\\\u[dD]")


@dataclass(frozen=True)
class Document:
    resolver: Resolver
    validator: jsonschema_rs.Validator
    forgiven: tuple[str, ...]  # Pointers to the malformed keywords that were taken out.


def load(text: bytes, lenient: bool) -> Document:
    """With `lenient`, a malformed keyword is dropped wherever the schema still makes sense without it."""
    try:
        root = Place(parse_json(text.decode("utf-8-sig")))
    except RecursionError:
        raise unsupported(f"its JSON nests more than {MAX_JSON_DEPTH} levels deep") from None
    except ValueError as error:
        raise invalid(f"it is not JSON ({excerpt(str(error))})", "") from None
    if not isinstance(root.value, dict | bool):
        raise invalid("a schema is an object or a boolean", "")

    resolver, places, forgiven = _audited(root, lenient)
    resolver.refuse_circles(places)
    for place in places:
        if "pattern" in place.keywords or "patternProperties" in place.keywords:
            forgiven += _check_patterns(place, lenient)
    try:
        validator = drafts.compile_validator(root.value, resolver.draft)
    except jsonschema_rs.ValidationError as error:
        refusal = unsupported if error.kind.name in ("$ref", "format") else invalid
        raise refusal(
            excerpt(error.message.replace(BASE_URI, ""), 200), pointer_to(*error.instance_path)
        ) from None
    return Document(resolver, validator, tuple(forgiven))


def parse_json(text: str) -> Any:
    """JSON that other programs can read too: finite numbers, whole characters and bounded depth."""
    value = json.loads(text, parse_constant=_finite, parse_float=_finite, parse_int=_integer)
    level: list[Any] = [[value]]  # The containers at one depth, each as its members.
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            member.values() if type(member) is dict else member
            for members in level
            for member in members
            if type(member) in (dict, list) and member
        ]
        if not level:
            if _SURROGATE.search(text):
                json.dumps(value, ensure_ascii=False).encode()  # Raises on half of a pair.
            return value
    raise RecursionError


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{excerpt(text, 20)} is not a finite number")
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)


def _audited(root: Place, lenient: bool) -> tuple[Resolver, list[Place], list[str]]:
    """A resolver over a well-formed document, the places that it reaches, and what was dropped."""
    draft, valid = drafts.choose(root, lenient)
    resolver = Resolver(root, draft)
    forgiven: list[str] = []
    # Even if it is valid: a meta-schema passes over unknown keywords, yet a reference may lead into one.
    suspects = resolver.reachable() if valid else list(resolver.bases)
    while True:
        dropped = [pointer for place in suspects for pointer in drafts.audit(place, draft, lenient)]
        if valid and not dropped:
            return resolver, suspects, forgiven
        forgiven += dropped
        resolver, valid = Resolver(Place(root.value), draft), True
        suspects = resolver.reachable()


def _check_patterns(place: Place, lenient: bool) -> list[str]:
    forgiven = []
    if isinstance(place.keywords.get("pattern"), str):
        portable = _portable(place.value["pattern"], place / "pattern", lenient)
        if portable is None:
            forgiven.append((place / "pattern").pointer)
            del place.value["pattern"]
        else:
            place.value["pattern"] = portable
    for member in place.members("patternProperties"):
        portable = _portable(str(member.step), member, lenient)
        if portable != member.step:
            holder = place / "patternProperties"
            del holder.value[member.step]
            if portable is None:
                forgiven.append(member.pointer)
            else:
                holder.value[portable], holder.children[portable] = member.value, member
    return forgiven


def _portable(source: str, place: Place, lenient: bool) -> str | None:
    try:
        return regex.parse(source).portable
    except TooComplex:
        if lenient:
            return None
        limits = f"{regex.MAX_LENGTH:,} characters, {MAX_NESTING} levels of groups and nine-digit counts"
        raise unsupported(f"the pattern is past the limits, which include {limits}", place.pointer) from None
    except InvalidPattern as error:
        if lenient and _is_foreign_pattern(source):
            return None
        reason = f"{excerpt(source)!r} is not an ECMA-262 regular expression: {error}"
        raise invalid(reason, place.pointer) from None


def _is_foreign_pattern(source: str) -> bool:
    """Tool servers often publish the patterns of their own language.

    Python's engine judges them, once it is spared what Go and Rust add: \\z, \\pL and \\p{Han}.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(_PROPERTY.sub("a", source).replace(r"\z", r"\Z"))
    except (re.error, RecursionError, OverflowError):
        return False
    return True
