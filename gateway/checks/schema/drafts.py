"""The drafts of JSON Schema: which one a schema follows, and which of its keywords break that draft."""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import jsonschema_rs

from gateway.checks.schema.limits import excerpt, invalid
from gateway.checks.schema.references import BASE_URI, Place
from gateway.checks.schema.text.formats import UUIDS

_DRAFTS: dict[int, tuple[str, type[jsonschema_rs.Validator]]] = {
    2020: ("https://json-schema.org/draft/2020-12/schema", jsonschema_rs.Draft202012Validator),
    2019: ("https://json-schema.org/draft/2019-09/schema", jsonschema_rs.Draft201909Validator),
    7: ("http://json-schema.org/draft-07/schema#", jsonschema_rs.Draft7Validator),
    6: ("http://json-schema.org/draft-06/schema#", jsonschema_rs.Draft6Validator),
    4: ("http://json-schema.org/draft-04/schema#", jsonschema_rs.Draft4Validator),
}
_DRAFT_NAME = re.compile(r"json-schema\.org/draft[-/](0[467]|2019|2020)")
_TYPES = "object, array, string, number, integer, boolean and null"
_COMPANIONS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}  # Draft 4 wants both.


def compile_validator(schema: Any, draft: int) -> jsonschema_rs.Validator:
    validator = _DRAFTS[2020 if isinstance(schema, bool) else draft][1]
    uuids: dict[str, Callable[..., bool]] = {name: partial(_fits, pattern) for name, pattern in UUIDS.items()}
    return validator(schema, formats=uuids, validate_formats=True, offline=True, base_uri=BASE_URI)


def _fits(pattern: str, text: str) -> bool:
    return re.fullmatch(pattern, text) is not None


@lru_cache(maxsize=128)
def defines_format(draft: int, name: str) -> bool:
    return not compile_validator({"format": name}, draft).is_valid("~[\x00")


def choose(root: Place, lenient: bool) -> tuple[int, bool]:
    """The declared draft, or else the newest under which the schema is valid; and whether it is valid."""
    declared = _DRAFT_NAME.search(str(root.keywords.get("$schema", "")))
    candidates = [int(declared[1])] if declared else []
    if lenient or not declared:
        candidates += _DRAFTS
    for draft in candidates:
        if _meta_validator(draft).is_valid(root.value):
            return draft, True
    return candidates[0], False


def audit(place: Place, draft: int, lenient: bool) -> list[str]:
    """Refuses a schema's own malformed keywords or, with `lenient`, drops them and returns their pointers."""
    meta, outline = _meta_validator(draft), _outline(place)
    faults = {}
    if not meta.is_valid(outline):
        for keyword, value in outline.items():
            alone = {_COMPANIONS[keyword]: 0} if _COMPANIONS.get(keyword) in outline else {}
            if fault := next(meta.iter_errors(alone | {keyword: value}), None):
                faults[keyword] = excerpt(fault.message, 200)
    if isinstance(name := outline.get("$id"), str) and draft > 4 and not _uri_validator().is_valid(name):
        faults["$id"] = f"{excerpt(name)!r} is not a URI"

    for keyword, reason in faults.items():
        value, pointer = place.value[keyword], (place / keyword).pointer
        if keyword == "type" and value is not None:
            raise invalid(f"{excerpt(json.dumps(value))} is not a type; the types are {_TYPES}", pointer)
        if not lenient:
            raise invalid(reason, pointer)
        if keyword == "properties" and isinstance(value, dict):  # The model should still see every name.
            value.update({name: {} for name, member in value.items() if not isinstance(member, dict)})
        else:
            del place.value[keyword]
    return [place.pointer + f"/{keyword}" for keyword in faults]


def _outline(place: Place) -> dict[str, Any]:
    """The keywords with each subschema emptied, since those get an audit of their own."""
    outline = dict(place.keywords)
    for keyword, member in place.subschemas():
        if not isinstance(member.value, dict):
            continue
        if member.parent is place:
            outline[keyword] = {}
        else:
            if outline[keyword] is place.value[keyword]:
                outline[keyword] = outline[keyword].copy()
            outline[keyword][member.step] = {}
    return outline


@cache
def _meta_validator(draft: int) -> jsonschema_rs.Validator:
    uri, validator = _DRAFTS[draft]
    return validator({"$ref": uri}, validate_formats=False, offline=True)


@cache
def _uri_validator() -> jsonschema_rs.Validator:
    return compile_validator({"format": "uri-reference"}, 2020)
