"""Rewritten schemas on the real builds: their grammars parse, are tame, and say only what is allowed."""

import json
import random
from pathlib import Path

import pytest

from gateway.checks.gbnf import hazards, matches
from gateway.checks.gbnf.ambiguity import find_explosion
from gateway.checks.gbnf.outline import Outline
from gateway.checks.gbnf.parser import parse
from gateway.checks.schema import prepare, verify
from gateway.checks.schema.text import formats
from gateway.core.errors import GatewayError
from tests.checks.schema.sentences import Sentences
from tests.support import schemas
from tests.support.bare_server import BUILDS, bare_server
from tests.support.models.puppet import HOLLOW_CALL, puppet

TEMPLATE = Path(__file__).parents[2] / "cases/tools.jinja"


@pytest.fixture(scope="module", params=BUILDS)
def server(request):
    flags = ["-m", str(puppet(HOLLOW_CALL)), "--jinja", "--chat-template-file", str(TEMPLATE)]
    with bare_server(request.param, *flags) as running:
        yield running


def encoded(schema):
    return json.dumps(schema).encode()


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def safe_grammar(server, rewritten):
    grammar = server.compile(json.loads(rewritten))
    assert server.enforces(grammar), rewritten
    outline = Outline(parse(grammar))
    hazards.check_structure(outline)
    assert find_explosion(outline) is None, rewritten
    return grammar


def assert_says_only_what_is_valid(grammar, schema, count):
    sentences = Sentences(parse(grammar), random.Random(0))
    for _ in range(count):
        sentence = sentences.draw()
        try:
            verify(schema, sentence)
        except GatewayError as error:
            # The backend's own rules for numbers, escapes and undeclared names are a little too wide.
            excused = ("finite", "surrogates", *(["not JSON"] if "additional-k ::=" in grammar else []))
            assert any(fault in error.message for fault in excused), (schema, sentence)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "[A-Z]{2}", "maxLength": 4}, ["AB", 'x"AB'], ["Ab", "xxxAB"]),
        ({"type": "string", "pattern": r"^é+\\.$"}, ['éé\\"'], ["é", "é\\\n"]),
        ({"enum": ['a"b', "c\\d\n", ["\t"], 1]}, ['a"b', "c\\d\n", ["\t"], 1], ["ab", []]),
        ({"enum": [f"v{n}" for n in range(2000)]}, ["v0", "v19", "v1999"], ["v", "v2000"]),
        ({"type": "string", "maxLength": 1900}, ["a" * 1900], ["a" * 1901]),
        ({"type": "array", "items": {"const": 1}, "maxItems": 1900}, [[], [1] * 1900], [[1] * 1901]),
        ({"type": "integer", "minimum": 100}, [100, 998, 999, 1000, 10**12], [10, 99]),
        ({"type": "integer", "minimum": 115}, [115, 1000], [114]),
        ({"type": "integer", "minimum": 10**9}, [10**9, 2**31, 10**12], [10**9 - 1]),
        ({"type": "integer", "minimum": 10**14 + 5}, [10**14 + 5, 10**15], [10**14 + 4, 2**31]),
        (
            {"type": "integer", "minimum": -(2**40), "maximum": 2**41},
            [-(2**40), 2**41],
            [2**41 + 1, -(2**41)],
        ),
        ({"properties": {'a"\\\n#[': {"const": 1}}}, [{}, {'a"\\\n#[': 1}], [{'a"\\\n#[': 2}]),
        ({"type": "integer", "minimum": 2**40, "maximum": 2**40 + 1}, [2**40], [0]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63}, [-(2**40), 2**40], [0.5]),
        ({"prefixItems": [{"const": 1}, {"const": 2}], "items": False}, [[], [1], [1, 2]], [[2], [1, 2, 3]]),
        (
            closed(**{"": {"const": 1}, "decimal_part": {"const": 2}, "n": {"type": "number"}}),
            [{"": 1, "decimal_part": 2, "n": 0.5}],
            [1],
        ),
        (
            {"properties": {"next": {"$ref": "#"}, "any": True}},
            [{"next": {"next": {"any": 1}}}],
            [{"next": {"next": 1}}],
        ),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{}, {"b": 1}, {"a": 1, "b": []}], [{"y": 1}]),
        ({"propertyNames": False}, [{}], [{"y": 1}]),
        ({"properties": {"$ref": {"type": "string"}}, "required": ["$ref"]}, [{"$ref": "a"}], [1]),
    ],
)
def test_the_compiled_grammar_means_what_the_schema_does(server, schema, good, bad):
    grammar = safe_grammar(server, prepare(encoded(schema)).schema)
    verdicts = [matches(grammar, json.dumps(value, ensure_ascii=False)) for value in good + bad]
    assert verdicts == [True] * len(good) + [False] * len(bad)


def test_a_format_yields_only_strings_that_pass_verification(server):
    for name in formats.PATTERNS:
        rewrite = prepare(schema := encoded({"type": "string", "format": name}))
        assert rewrite.relaxed == ()
        assert_says_only_what_is_valid(safe_grammar(server, rewrite.schema), schema, 60)


def test_hazardous_schemas_compile_to_tame_grammars(server):
    hazardous = [{"type": "string", "pattern": pattern} for pattern in schemas.HOSTILE_PATTERNS]
    hazardous += [make(random.Random(seed)) for make in schemas.HAZARDS for seed in (1, 4)]
    served = 0
    for schema in hazardous:
        try:
            rewrite = prepare(encoded(schema))
        except GatewayError:
            continue
        safe_grammar(server, rewrite.schema)
        served += 1
    assert served >= 18


def test_random_schemas_say_only_what_is_valid_unless_a_keyword_is_reported(server):
    checked = 0
    for seed in range(90):
        schema = encoded(schemas.valid_schema(random.Random(seed)))
        try:
            rewrite = prepare(schema)
        except GatewayError as error:
            assert error.code == "unsatisfiable_schema"
            continue
        grammar = safe_grammar(server, rewrite.schema)
        if not rewrite.relaxed:
            assert_says_only_what_is_valid(grammar, schema, 8)
            checked += 1
    assert checked >= 40


ANSWER = closed(
    code={"type": "string", "pattern": r"^\d{2}(?:a|b)$"},
    mode={"$ref": "#/properties/mode/$defs/m", "$defs": {"m": {"enum": ['"x"']}}},
    next={"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 0}]},
)


def test_a_chat_answer_obeys(server):
    response_format = {
        "type": "json_schema",
        "json_schema": {"schema": json.loads(prepare(encoded(ANSWER)).schema)},
    }
    body = {"messages": [{"role": "user", "content": "Say hello."}], "temperature": 0, "max_tokens": 80}
    message = server.ask("/v1/chat/completions", body | {"response_format": response_format})["choices"][0][
        "message"
    ]
    verify(encoded(ANSWER), message["content"])


def test_a_tool_call_obeys(server):
    function = {"name": "lookup", "parameters": json.loads(prepare(encoded(ANSWER), tool=True).schema)}
    body = {
        "messages": [{"role": "user", "content": "Call the lookup tool."}],
        "tools": [{"type": "function", "function": function | {"description": "A tool."}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 120,
    }
    (call,) = server.ask("/v1/chat/completions", body)["choices"][0]["message"]["tool_calls"]
    verify(encoded(ANSWER), call["function"]["arguments"])
