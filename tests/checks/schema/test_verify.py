"""Output is held to the schema as the user wrote it."""

import json

import pytest

from gateway.checks.schema import verify
from gateway.core.errors import GatewayError


def violation(schema, output):
    with pytest.raises(GatewayError) as caught:
        verify(json.dumps(schema).encode(), output)
    assert caught.value.code == "output_violates_schema"
    return caught.value


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"uniqueItems": True}, [1, 2], [1, 1]),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "uuid4"}, "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d", "9b1deb4d-3b7d-1bad-9bdd-2b0d7b3dcb6d"),
        ({"minimum": 0.25, "maximum": 0.3}, 0.3, 0.31),
        ({"multipleOf": 0.01}, 19.99, 19.991),
        ({"maximum": 10**30}, 10**30, 10**30 + 1),
        ({"pattern": "^(?!0)[0-9]{2}$"}, "10", "01"),
        ({"pattern": r"^\d$"}, "3", "٣"),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"pattern": "^[^]{2}{$"}, "\n\n{", "a{"),
        ({"patternProperties": {r"^[\w-.]$": {"type": "null"}}}, {"-": None}, {"-": 1}),
        (
            {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True},
            2,
            1,
        ),
        ({"items": [{"type": "null"}]}, [None, 1], [1]),
        ({"type": "string", "required": True}, "a", 1),
    ],
    ids=json.dumps,
)
def test_keywords_beyond_a_grammar_are_verified(schema, good, bad):
    verify(json.dumps(schema).encode(), json.dumps(good))
    violation(schema, json.dumps(bad))


def test_the_pointer_leads_into_the_output():
    schema = {"properties": {"a/b": {"items": {"type": "null"}}}}
    assert violation(schema, '{"a/b": [null, 1]}').details == {"pointer": "/a~1b/1"}


@pytest.mark.parametrize("output", ["", "Sure!", "{} {}", '{"a": ', "NaN", "1e999", r'"\ud800"', "[" * 9999])
def test_what_other_programs_could_not_read_is_a_violation(output):
    assert violation({}, output).details == {"pointer": ""}


def test_a_long_output_is_quoted_briefly_with_the_reason():
    message = violation({"maxLength": 3}, json.dumps("x" * 100_000)).message
    assert len(message) < 300
    assert "longer than 3" in message


def test_the_message_suits_a_sample_as_well_as_an_answer():
    assert violation({"items": {"type": "null"}}, "[1]").message.startswith(
        "The text violates the schema at /0"
    )
