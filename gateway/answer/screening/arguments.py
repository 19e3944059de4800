"""The types of a tool's arguments, for syntaxes that do not tell a string from the JSON that it spells."""

import json
from typing import Any

from gateway.core.types import Json

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_PYTHON = {"None": "null", "True": "true", "False": "false"}  # as templates print them
_MOST_BRANCHES = 256


def branches_of(tool: Any, key: str) -> list[Json]:
    """The schemas that one parameter may follow, each with a list under `type`. It errs towards more."""
    found, branches = list[Json](), [_child(_child(tool, "properties"), key)]
    for schema in branches:  # which grows
        if not isinstance(schema, dict) or len(branches) > _MOST_BRANCHES:
            return [{"type": [*_TYPES.values(), "string"]}]
        if named := schema.get("type"):
            found.append(schema | {"type": [named] if isinstance(named, str) else named})
        elif "enum" in schema or "const" in schema:
            found.append({"type": list(map(_type, schema.get("enum") or [schema.get("const")]))})
        elif isinstance(reference := schema.get("$ref"), str):
            branches.append(_target(tool, reference))
        else:
            branches += schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or [None]
    return found


def allows(branches: list[Json], *types: str) -> bool:
    return any(each in branch["type"] for branch in branches for each in types)


def typed(text: str, branches: list[Json]) -> Any:
    """The JSON value that the text spells, if a branch has room for it. Otherwise the text."""
    may_be_text = allows(branches, "string")
    try:
        value = json.loads(text if may_be_text else _PYTHON.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str) or (may_be_text and isinstance(value, int | float)):  # "007" and "1.10" stay
        return text
    return value if any(_has_shape(value, branch) for branch in branches) else text


def _has_shape(value: Any, schema: Json) -> bool:
    """A look at its top level, which needs no sandbox."""
    named = schema.get("type") or _type(value)
    if _type(value) not in (
        "number" if each == "integer" else each for each in ([named] if isinstance(named, str) else named)
    ):
        return False
    if isinstance(value, list) and isinstance(items := schema.get("items"), dict):
        return all(_has_shape(each, items) for each in value)
    if not isinstance(value, dict):
        return True
    is_closed = schema.get("additionalProperties") is False
    return all(key in value for key in schema.get("required") or ()) and (
        not is_closed or are_declared(schema, value)
    )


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
