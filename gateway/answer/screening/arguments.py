"""The types of a tool's arguments, for syntaxes that do not tell a string from the JSON that it spells."""

import json
from typing import Any

from gateway.core.types import Json

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ANY = frozenset({*_TYPES.values(), "string"})
_PYTHON = {"None": "null", "True": "true", "False": "false"}  # as templates print them
_MOST_BRANCHES = 256


def types_of(tool: Any, key: str) -> frozenset[str]:
    """What a tool's schema allows for one parameter. It errs towards more."""
    found, branches = set[str](), [_child(_child(tool, "properties"), key)]
    for schema in branches:  # which grows
        if not isinstance(schema, dict) or len(branches) > _MOST_BRANCHES:
            return _ANY
        if named := schema.get("type"):
            found.update([named] if isinstance(named, str) else named)
        elif "enum" in schema or "const" in schema:
            found.update(map(_type, schema.get("enum") or [schema.get("const")]))
        elif isinstance(reference := schema.get("$ref"), str):
            branches.append(_target(tool, reference))
        else:
            branches += schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or [None]
    return frozenset("number" if each == "integer" else each for each in found)


def typed(text: str, allowed: frozenset[str]) -> Any:
    """The JSON value that the text spells, if its type is allowed. Otherwise the text."""
    try:
        value = json.loads(_PYTHON.get(text.strip(), text) if "string" not in allowed else text)
    except (ValueError, RecursionError):
        return text
    is_meant = not isinstance(value, int | float) or "string" not in allowed  # "007" and "1.10" stay
    return value if is_meant and _type(value) in allowed - {"string"} else text


def encoded(value: Any) -> str:
    """Raises ValueError for what JSON cannot carry, such as NaN or half a surrogate pair."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode().decode()


def are_declared(tool: Any, arguments: Json) -> bool:
    """A schema allows unknown keys unless it says otherwise, but a call that has one is doubtful."""
    properties = _child(tool, "properties")
    is_open = _child(tool, "additionalProperties") or _child(tool, "patternProperties")
    return bool(is_open) or not isinstance(properties, dict) or arguments.keys() <= properties.keys()


def _type(value: Any) -> str:
    return _TYPES.get(type(value), "string")


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _target(schema: Any, reference: str) -> Any:
    for key in reference.split("/")[1:] or [""]:
        schema = _child(schema, key)
    return schema
