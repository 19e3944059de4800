"""Which schemas are refused, with what code, and where the error points."""

import json
import random

import pytest

from gateway.checks.schema import prepare
from gateway.core.errors import GatewayError
from tests.support.schemas import MALFORMED, VALUES, random_schema, valid_schema

DRAFT_4 = "http://json-schema.org/draft-04/schema#"


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def refusal(schema, tool=False):
    with pytest.raises(GatewayError) as caught:
        prepare(schema if isinstance(schema, bytes) else json.dumps(schema).encode(), tool)
    return caught.value.code, caught.value.details["pointer"]


@pytest.mark.parametrize("schema", MALFORMED, ids=json.dumps)
def test_a_malformed_keyword_is_pointed_at(schema):
    remote = str(schema.get("$ref")).endswith(".json")
    code = "unsupported_schema" if remote else "invalid_schema"
    assert refusal(holding(schema)) == (code, f"/properties/a/{next(iter(schema))}")


@pytest.mark.parametrize("text", [b"", b"[]", b"null", b"\xff", b'{"const": NaN}', rb'{"const": "\ud800"}'])
def test_what_is_not_a_json_object_is_invalid(text):
    assert refusal(text) == ("invalid_schema", "")


def test_a_schema_is_held_to_its_declared_draft():
    assert refusal({"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": 3})[1] == "/exclusiveMinimum"


def test_a_target_that_the_meta_schema_passes_over_is_checked_too():
    schema = {"$schema": DRAFT_4, "$ref": "#/$defs/a", "$defs": {"a": {"minLength": "x"}}}
    assert refusal(schema) == ("invalid_schema", "/$defs/a/minLength")


def test_a_file_is_never_read(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    reference = {"$ref": (tmp_path / "a.json").as_uri()}
    assert refusal(reference) == ("unsupported_schema", "/$ref")
    assert refusal({"$defs": {"unused": reference}})[0] == "unsupported_schema"


@pytest.mark.parametrize("tool", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
        {"anyOf": [{"type": "null"}, {"allOf": [{"$ref": "#"}]}]},
        holding({"type": "strng"}),
        holding({"pattern": "^*a$"}),
    ],
    ids=json.dumps,
)
def test_circles_and_nonsense_are_invalid_even_in_a_tool(schema, tool):
    assert refusal(schema, tool)[0] == "invalid_schema"


@pytest.mark.parametrize(
    "schema", [{"type": "array"}, {"type": ["string", "null"]}, {"enum": [1]}], ids=json.dumps
)
def test_a_tool_must_take_an_object(schema):
    assert refusal(schema, tool=True) == ("invalid_schema", "")


COLOR = {"type": "object", "properties": {"color": {}}}
CLOSED = COLOR | {"additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "pointer", "ending"),
    [
        (CLOSED, "/required/0", "additionalProperties rules out; the nearest in properties is 'color'."),
        (CLOSED | {"properties": {"size": {}}}, "/required/0", "additionalProperties rules out."),
        (COLOR | {"additionalProperties": {"not": {}}}, "/required/0", "is 'color'."),
        (COLOR | {"patternProperties": {"r$": False}}, "/required/0", "is 'color'."),
        ({"properties": {"colour": {}}, "allOf": [CLOSED]}, "/allOf/0", "is 'color'."),
        (COLOR | {"propertyNames": {"enum": ["color"]}}, "", "propertyNames rules out."),
    ],
)
def test_a_required_name_that_is_ruled_out_is_named(schema, pointer, ending):
    with pytest.raises(GatewayError, match="requires the property 'colour'") as caught:
        prepare(json.dumps(holding(schema | {"required": ["colour"]})).encode())
    assert caught.value.details["pointer"] == f"/properties/a{pointer}"
    assert caught.value.message.endswith(ending)


@pytest.mark.parametrize("name", ["additionalProperties", "patternProperties"])
def test_a_property_is_not_taken_for_the_keyword_of_its_name(name):
    schema = {"type": "object", "properties": {name: False}, "required": [name]}
    assert refusal(schema) == ("unsatisfiable_schema", f"/properties/{name}")


def test_a_required_name_that_is_not_listed_is_unsatisfiable():
    schema = {"type": "object", "propertyNames": {"enum": ["a"]}, "required": ["b"]}
    assert refusal(holding(schema)) == ("unsatisfiable_schema", "/properties/a")


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"enum": []},
        {"not": {}},
        {"type": "array", "minItems": 5, "maxItems": 2},
        {"type": "array", "minItems": 1, "items": False},
        {"type": "array", "prefixItems": [{}], "items": False, "minItems": 2},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
        {"type": "string", "minLength": 5, "maxLength": 2},
        {"type": "string", "pattern": "^a{3}$", "maxLength": 2},
        {"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 3},
        {"type": "string", "pattern": "[]"},
        {"type": "string", "format": "date", "maxLength": 4},
        {"type": "string", "enum": [1]},
        {"enum": ["a"], "minLength": 2},
        {"type": "integer", "minimum": 0.25, "maximum": 0.3},
        {"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5},
        {"type": "number", "exclusiveMinimum": 1, "maximum": 1},
        {"allOf": [{"type": "string"}, {"type": "null"}]},
        {"type": "object", "required": ["b"], "additionalProperties": False},
        {"type": "object", "required": ["b", "c"], "maxProperties": 1},
        {"type": "object", "properties": {"b": False}, "minProperties": 2, "additionalProperties": False},
    ],
    ids=json.dumps,
)
def test_an_impossible_property_is_refused_only_when_required(schema):
    code, pointer = refusal(holding(schema))
    assert code == "unsatisfiable_schema"
    assert pointer.startswith("/properties/a")
    optional = prepare(json.dumps({"type": "object", "properties": {"a": schema}}).encode())
    assert json.loads(optional.schema) == {"type": "object", "properties": {}}


def test_recursion_with_no_way_out_is_unsatisfiable():
    assert refusal(holding({"$ref": "#"})) == ("unsatisfiable_schema", "")


def chain(link, length):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    "schema",
    [
        b'{"items":' * 100_000 + b"{}" + b"}" * 100_000,
        chain(lambda inner: inner, 2000),
        chain(holding, 2000),
        chain(lambda inner: {"allOf": [inner, inner]}, 50),
        {"pattern": "(" * 5000 + ")" * 5000},
    ],
    ids=["nesting", "references", "properties", "doubling", "groups"],
)
def test_a_schema_past_a_limit_is_unsupported(schema):
    assert refusal(schema)[0] == "unsupported_schema"


def test_any_input_gets_a_rewrite_or_a_gateway_error():
    outcomes = set()
    for seed in range(500):
        rng = random.Random(seed)
        schema = valid_schema(rng) if seed % 2 else random_schema(rng)
        if seed % 2:
            keyword = rng.choice(
                ["type", "properties", "items", "required", "format", "$id", "not", "minimum"]
            )
            rng.choice([schema, schema["$defs"]["node"]])[keyword] = rng.choice(VALUES)
        try:
            assert json.loads(prepare(json.dumps(schema).encode(), tool=seed % 3 == 0).schema)
            outcomes.add("served")
        except GatewayError as error:
            outcomes.add(error.code)
    assert outcomes == {"served", "invalid_schema", "unsatisfiable_schema", "unsupported_schema"}
