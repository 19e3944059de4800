"""What the backend is given, and what is reported as left to verification."""

import json
import pickle
import re

import pytest

from gateway.checks.schema import prepare

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
ANY = {"type": ["string", "number", "boolean", "null", "object", "array"]}
NULL = {"type": "null"}


def rewrite(schema, tool=False):
    result = prepare(json.dumps(schema).encode(), tool)
    return json.loads(result.schema), result.relaxed


def text(pattern):
    return {"type": "string", "pattern": pattern}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (True, ANY),
        ({"description": "Anything."}, ANY),
        (text(r"^\d{3}$"), text("^[0-9]{3}$")),
        (text("^(?:S|XL)$"), text("^(S|XL)$")),
        (text("^(a*)*$"), text("^a*$")),
        (text(r"^a\.*$"), text("^a[.]*$")),
        (text("^x[a-z]+$") | {"minLength": 3, "maxLength": 5}, text("^x[a-z]{2,4}$")),
        ({"type": "array", "maxItems": 2}, {"type": "array", "items": ANY, "maxItems": 2}),
        (
            {"type": "object", "required": ["a"]},
            {"type": "object", "properties": {"a": ANY}, "required": ["a"]},
        ),
        ({"allOf": [{"type": "integer"}, {"exclusiveMinimum": 2.5}]}, {"type": "integer", "minimum": 3}),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, {"type": "integer", "minimum": 1}),
        (
            {"type": "integer", "minimum": 1, "maximum": 12, "multipleOf": 5},
            {"type": "integer", "enum": [5, 10]},
        ),
        ({"enum": ["a", "bb", 1], "type": "string", "minLength": 2}, {"type": "string", "enum": ["bb"]}),
        ({"oneOf": [{"type": "string"}, NULL]}, {"type": ["string", "null"]}),
        ({"$ref": "#n", "$defs": {"a": NULL | {"$anchor": "n"}}}, NULL),
        ({"$ref": "n.json", "$defs": {"a": NULL | {"$id": "n.json"}}}, NULL),
        ({"$ref": "#/$defs/List[Größe] a~1b", "$defs": {"List[Größe] a/b": NULL}}, NULL),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$id": "a", "$ref": "#/$defs/b"}, "b": NULL}}, NULL),
        ({"$schema": DRAFT_4, "$ref": "#/definitions/a", "type": "string", "definitions": {"a": NULL}}, NULL),
    ],
    ids=json.dumps,
)
def test_a_rewrite_that_loses_nothing_reports_nothing(schema, expected):
    assert rewrite(schema) == (expected, ())


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "maxItems": 5000}, "maxItems"),
        ({"type": "string", "maxLength": 10000}, "maxLength"),
        ({"type": "string", "format": "regex"}, "format"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, "propertyNames"),
        ({"type": "number", "minimum": 0.25}, "minimum"),
        ({"type": "integer", "maximum": 2**52}, "maximum"),
        ({"type": "object", "if": {"required": ["a"]}, "then": {"required": ["b"]}}, "if"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (text("^(?!0)[0-9]{2}$"), "pattern"),
        (text(".*a.{900}"), "pattern"),
    ],
    ids=json.dumps,
)
def test_a_relaxed_keyword_is_named_where_the_user_wrote_it(schema, keyword):
    wrapped = {"properties": {"a": {"$ref": "#/$defs/x~1y"}}, "$defs": {"x/y": schema}}
    assert rewrite(wrapped)[1] == (f"/$defs/x~1y/{keyword}",)


@pytest.mark.parametrize("tool", [False, True])
@pytest.mark.parametrize("names", [{"enum": ["a", "b"]}, {"$ref": "#/$defs/key"}], ids=["zod", "pydantic"])
def test_listed_property_names_become_optional_properties(names, tool):
    record = {"type": "object", "propertyNames": names, "additionalProperties": NULL}
    schema, relaxed = rewrite(record | {"$defs": {"key": {"type": "string", "enum": ["a", "b"]}}}, tool)
    assert (schema["properties"], relaxed) == ({"a": NULL, "b": NULL}, ())
    assert not schema.get("additionalProperties") and not schema.get("required")


def test_listed_property_names_meet_the_keywords_beside_them():
    names = {"anyOf": [{"const": "a"}, {"enum": ["b", "long", 1], "maxLength": 1}]}
    properties = {"z": NULL, "b": {"type": "boolean"}}
    schema, _ = rewrite({"propertyNames": names, "properties": properties, "required": ["b"]})
    assert (schema["properties"], schema["required"]) == ({"b": properties["b"], "a": ANY}, ["b"])


@pytest.mark.parametrize("tool", [False, True])
def test_a_uuid_of_one_version_is_decoded_as_such(tool):
    schema, relaxed = rewrite({"properties": {"a": {"type": "string", "format": "uuid4"}}}, tool)
    pattern = re.compile(schema["properties"]["a"]["pattern"])
    assert pattern.match("9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d") and not relaxed
    assert not pattern.match("9b1deb4d-3b7d-1bad-9bdd-2b0d7b3dcb6d")


def test_a_format_that_no_draft_defines_is_an_annotation():
    assert rewrite({"type": "string", "format": "base64"}) == ({"type": "string"}, ())


def test_properties_keep_their_order_through_all_of():
    parts = [{"properties": {"z": NULL, "a": NULL}}, {"properties": {"m": NULL}, "required": ["a"]}]
    schema, _ = rewrite({"allOf": parts})
    assert (list(schema["properties"]), schema["required"]) == (["z", "a", "m"], ["a"])


def test_a_byte_order_mark_changes_nothing_and_the_result_pickles():
    plain = prepare(b'{"type": "null"}')
    assert pickle.loads(pickle.dumps(prepare(b'\xef\xbb\xbf{"type":\r\n"null"}'))) == plain


def test_a_retry_can_have_bounded_numbers_as_a_grid():
    narrowed = prepare(b'{"type": "number", "minimum": 0.25, "exclusiveMaximum": 0.3}').narrowed
    assert json.loads(narrowed)["enum"] == [n / 1000 for n in range(250, 300)]
    assert prepare(b'{"type": "number"}').narrowed is None


def operations(order):
    def node(sign):
        parts = {"op": {"const": sign}, "left": {"$ref": "#"}}
        return {"type": "object", "properties": {name: parts[name] for name in order}, "required": order}

    return {"anyOf": [node("+"), node("-"), NULL]}


def test_a_recursive_union_is_merged_only_if_its_tag_comes_too_late():
    early, relaxed = rewrite(operations(["op", "left"]))
    assert (len(early["anyOf"]), relaxed) == (3, ())
    late, relaxed = rewrite(operations(["left", "op"]))
    assert (len(late["anyOf"]), relaxed) == (2, ("",))


def test_an_ordinary_tool_comes_out_unchanged():
    schema = {
        "type": "object",
        "description": "Search.",
        "properties": {
            "query": {"type": "string", "description": "Words.", "minLength": 1},
            "limit": {"type": "integer", "minimum": 1, "maximum": 50, "default": 10},
            "weight": {"type": "number", "minimum": 0},
            "since": {"type": "string", "format": "date-time"},
            "site": {"type": "string", "format": "uri"},
            "sort": {"type": "string", "enum": ["new", "top"], "title": "Sort"},
            "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
            "note": {"type": ["string", "null"], "description": "Optional."},
            "headers": {"type": "object", "additionalProperties": {"type": "string"}},
        },
        "required": ["query"],
        "additionalProperties": False,
    }
    relaxed = ("/properties/weight/minimum", "/properties/site/format", "/properties/tags/uniqueItems")
    assert rewrite(schema, tool=True) == (schema, relaxed)


@pytest.mark.parametrize("schema", [{}, True, {"type": "object"}, {"type": "object", "properties": {}}])
def test_a_tool_without_parameters_is_an_object(schema):
    assert rewrite(schema, tool=True)[0]["type"] == "object"


def test_a_tool_is_one_object_with_its_references_inlined():
    schema = {
        "properties": {"a": {"$ref": "#/$defs/id", "description": "First."}, "b": {"$ref": "#/$defs/id"}},
        "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
        "$defs": {"id": {"type": "string", "description": "An id."}},
    }
    described = {"a": "First.", "b": "An id."}
    properties = {name: {"type": "string", "description": words} for name, words in described.items()}
    assert rewrite(schema, tool=True) == ({"type": "object", "properties": properties}, ("/oneOf",))


def test_a_retry_of_a_tool_with_alternatives_gets_the_first_alone():
    first, second = ({"type": "object", "properties": {name: NULL}, "required": [name]} for name in "ab")
    result = prepare(json.dumps({"anyOf": [first, second]}).encode(), tool=True)
    assert list(json.loads(result.schema)["properties"]) == ["a", "b"]
    assert json.loads(result.narrowed) == first
    assert prepare(json.dumps(first).encode(), tool=True).narrowed is None


@pytest.mark.parametrize(
    "sloppy",
    [
        {"required": True},
        {"pattern": r"(?i)^a\Z"},
        {"minLength": "1"},
        {"description": None},
        {"enum": None},
        {"pattern": r"^\p{Han}+$"},
        {"pattern": r"^[\pL\P{Greek}]\z"},
    ],
    ids=json.dumps,
)
def test_a_malformed_keyword_in_a_tool_is_relaxed(sloppy):
    schema, relaxed = rewrite({"type": "object", "properties": {"a": {"type": "string"} | sloppy}}, tool=True)
    assert schema["properties"] == {"a": {"type": "string"}}
    assert relaxed == (f"/properties/a/{next(iter(sloppy))}",)


def test_a_pattern_that_a_tool_loses_is_still_shown_to_the_model():
    schema, _ = rewrite({"properties": {"a": text(r"^\p{L}+$")}}, tool=True)
    assert schema["properties"]["a"] == {"type": "string", "description": r"Pattern: ^\p{L}+$"}


def test_two_tools_never_share_the_name_of_a_definition():
    one, other = (rewrite({"properties": {name: {"$ref": "#"}}}, tool=True)[0] for name in "ab")
    assert one["$defs"].keys().isdisjoint(other["$defs"])
