"""Spells a tool's schema for a template that fails on a list under `type`."""

from typing import Any

import orjson

_ONE, _LIST, _BY_NAME = ("items", "additionalProperties"), ("anyOf", "prefixItems"), ("properties", "$defs")


def without_type_lists(schema: bytes) -> bytes:
    """Of a rewritten schema, which has no other keywords with schemas under them."""
    return orjson.dumps(_respelt(orjson.loads(schema))) if b'"type":[' in schema else schema


def _respelt(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: _respelt(schema[key]) for key in _ONE if key in schema}
    schema |= {key: list(map(_respelt, schema[key])) for key in _LIST if key in schema}
    schema |= {
        key: {name: _respelt(each) for name, each in schema[key].items()} for key in _BY_NAME if key in schema
    }
    if isinstance(schema.get("type"), list):
        schema["anyOf"] = [{"type": kind} for kind in schema.pop("type")]
    return schema
