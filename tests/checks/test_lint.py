"""Warnings about constraints that are valid."""

import json

import pytest

from gateway.checks.lint import MOST, warnings


def of_schema(schema):
    return warnings(None, json.dumps(schema).encode())


def test_a_rule_defined_twice_is_pointed_at_but_not_one_in_a_string_or_a_comment():
    text = '\ufeffroot ::= a "a ::= b" # a ::= c\r\na ::= "1"\r\n  a ::= "2"\r\n'
    [found] = warnings(text, None)
    assert (found["line"], found["column"]) == (3, 3) and "'a' is defined again" in found["message"]
    assert len(warnings('root ::= "a"\n' * 99, None)) == MOST


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("maxlength", "maxLength"), ("requierd", "required"), ("max_items", "maxItems"), ("tpye", "type")],
)
def test_a_misspelt_keyword_is_pointed_at(typed, meant):
    [found] = of_schema({"properties": {"a/b": {"anyOf": [{typed: 1}]}}})
    assert found["pointer"] == f"/properties/a~1b/anyOf/0/{typed}" and f"'{meant}'?" in found["message"]


def test_names_values_and_keywords_of_other_vocabularies_are_left_alone():
    others = (
        "nullable discriminator deprecated readOnly writeOnly contentEncoding contentMediaType contentSchema "
        "$dynamicAnchor $recursiveAnchor $vocabulary x-type name"
    )
    schema = {"properties": {"tpye": {"const": {"tpye": 1}}}, "$defs": {"itemz": True}}
    assert of_schema(schema | dict.fromkeys(others.split(), True)) == of_schema(True) == []
