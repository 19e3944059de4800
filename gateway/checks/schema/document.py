"""Reads a user's schema: its JSON, its draft, whether it is valid, and its validator."""

import json
import math
import re
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import jsonschema_rs

from gateway.checks.schema import regex
from gateway.checks.schema.expressions import TooComplex
from gateway.checks.schema.limits import MAX_JSON_DEPTH, excerpt, invalid, unsupported
from gateway.checks.schema.references import Place, Resolver, pointer_to

_DRAFTS: dict[int, tuple[str, type[jsonschema_rs.Validator]]] = {
    4: ("http://json-schema.org/draft-04/schema#", jsonschema_rs.Draft4Validator),
    6: ("http://json-schema.org/draft-06/schema#", jsonschema_rs.Draft6Validator),
    7: ("http://json-schema.org/draft-07/schema#", jsonschema_rs.Draft7Validator),
    2019: ("https://json-schema.org/draft/2019-09/schema", jsonschema_rs.Draft201909Validator),
    2020: ("https://json-schema.org/draft/2020-12/schema", jsonschema_rs.Draft202012Validator),
}
_DRAFT_NAME = re.compile(r"json-schema\.org/draft[-/](0[467]|2019|2020)")
_TYPES = "object, array, string, number, integer, boolean and null"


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

    draft, faults = _choose_draft(root)
    forgiven = [pointer for fault in faults for pointer in _forgive(root, fault, lenient)]
    resolver = Resolver(Place(root.value), draft)
    places = resolver.reachable()
    resolver.refuse_circles(places)
    for place in places:
        forgiven += _check_patterns(place, lenient)
    try:
        validator = compile_validator(root.value, draft)
    except jsonschema_rs.ValidationError as error:
        refusal = unsupported if error.kind.name in ("$ref", "format") else invalid
        raise refusal(excerpt(error.message, 200), pointer_to(*error.instance_path)) from None
    return Document(resolver, validator, tuple(forgiven))


def compile_validator(schema: Any, draft: int) -> jsonschema_rs.Validator:
    if isinstance(schema, bool):
        draft = 2020
    return _DRAFTS[draft][1](schema, validate_formats=True, offline=True)


def parse_json(text: str) -> Any:
    """JSON that other programs can read too: finite numbers, whole characters and bounded depth."""
    value = json.loads(text, parse_constant=_finite, parse_float=_finite, parse_int=_integer)
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            member
            for holder in level
            if isinstance(holder, dict | list)
            for member in (holder.values() if isinstance(holder, dict) else holder)
        ]
        if not level:
            json.dumps(value, ensure_ascii=False).encode()  # Raises on half of a surrogate pair.
            return value
    raise RecursionError


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{excerpt(text, 20)} is not a finite number")
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)


@cache
def _meta_validator(draft: int) -> jsonschema_rs.Validator:
    uri, validator = _DRAFTS[draft]
    return validator({"$ref": uri}, validate_formats=False, offline=True)


def _choose_draft(root: Place) -> tuple[int, list[jsonschema_rs.ValidationError]]:
    """The declared draft, or else the newest under which the schema is valid, with the faults under it."""
    if isinstance(root.value, bool):
        return 2020, []
    declared = _DRAFT_NAME.search(str(root.value.pop("$schema", "")))
    candidates = [int(declared[1])] if declared else [2020, 2019, 7, 4]
    for draft in candidates:
        if _meta_validator(draft).is_valid(root.value):
            return draft, []
    return candidates[0], list(_meta_validator(candidates[0]).iter_errors(root.value))


def _forgive(root: Place, fault: jsonschema_rs.ValidationError, lenient: bool) -> list[str]:
    """Takes out the keyword at fault, or refuses the schema."""
    if isinstance(fault.kind, jsonschema_rs.ValidationErrorKind.AnyOf):
        # Where a keyword takes a schema or a list, the fault inside it says more than "neither".
        inner = [error for errors in fault.kind.context for error in errors]
        if deeper := [error for error in inner if len(error.instance_path) > len(fault.instance_path)]:
            return [pointer for error in deeper for pointer in _forgive(root, error, lenient)]
    path = list(fault.instance_path)
    while path and isinstance(path[-1], int):
        path.pop()
    if path[-1:] == ["type"] and path[-2:-1] != ["properties"] and fault.instance is not None:
        reason = f"{excerpt(json.dumps(fault.instance))} is not a type; the types are {_TYPES}"
        raise invalid(reason, pointer_to(*path))
    if not lenient or not path:
        raise invalid(excerpt(fault.message, 200), pointer_to(*fault.instance_path))
    holder = root.value
    try:
        for step in path[:-1]:
            holder = holder[step]
        if path[-2:-1] == ["properties"] and not isinstance(holder[path[-1]], dict):
            holder[path[-1]] = {}
        else:
            del holder[path[-1]]
    except KeyError:  # It went with an earlier fault.
        return []
    return [pointer_to(*path)]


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
        limits = (
            f"{regex.MAX_LENGTH:,} characters, {regex.MAX_NESTING} levels of groups and nine-digit counts"
        )
        raise unsupported(f"the pattern is past the limits, which include {limits}", place.pointer) from None
    except regex.InvalidPattern as error:
        if lenient and _is_python_pattern(source):
            return None
        reason = f"{excerpt(source)!r} is not an ECMA-262 regular expression: {error}"
        raise invalid(reason, place.pointer) from None


def _is_python_pattern(source: str) -> bool:
    """Tool servers often publish the patterns of their own language, where Go and Rust write \\Z as \\z."""
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(source.replace(r"\z", r"\Z"))
    except (re.error, RecursionError, OverflowError):
        return False
    return True
