"""Seeded JSON Schemas for fuzzing: ordinary ones, malformed ones, and ones that harm a bare llama-server."""

import random
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

NAMES = ("a", "b", "id", "kind", "name", "items", "type")
ODD_NAMES = (
    *(
        "",
        "*",
        "root",
        "space",
        "string",
        "char",
        "decimal_part",
        "integral part",
        "a-kv",
        "$ref",
        "ü",
        "名前",
    ),
    *('q"t', "b\\s", "line\nfeed", "\x00", "]", "^", "a/b~c", 'x" [z-a] #', "n" * 300),
)
VALUES = (
    *(None, True, False, 0, 1, -7, 100, 2.5, -0.25, 2**31, "", "a", "ab", "AB", "a-1", "007", "é", "😀"),
    *('"', "\\", "\n", "\x00", "\U00050000", [], [1], ["a", '"'], {}, {"a": 1}, {"$ref": "x"}, {"a": "\\"}),
)
FORMATS = (
    *("date", "time", "date-time", "duration", "uuid", "email", "hostname", "ipv4", "ipv6", "uri"),
    *("uri-reference", "json-pointer", "relative-json-pointer", "regex", "int32"),
)
ATOMS = (
    *(
        "a",
        "b",
        "ab",
        "-",
        "0",
        ".",
        r"\.",
        r"\d",
        r"\w",
        r"\s",
        r"\S",
        r"\D",
        "[a-c]",
        "[^a]",
        r"[\w-.]",
        "[^]",
    ),
    *('"', r"\\", r"\n", r"\x01", r"\u00e9", "é", "😀", r"\/", r"\-", r"[\]^]", r"\p{Lu}"),
)
QUANTIFIERS = ("",) * 8 + ("?", "*", "+", "+?", "{2}", "{0,3}", "{1,2}", "{2,}", "{0}")
HOSTILE_PATTERNS = (
    *("^(a*)*$", "^(a?b?)+$", "^(|a){0,50}$", "^((a{1,90}){1,90}){1,90}$", "^(a|a|aa)*b$", "^a{0,100000}$"),
    *("^(a{0,1500}b{0,1500})?$", "^(?=.*a)(?!b).+$", r"^(a)\1$", r"\bword\b", "^[]$", "a^b", "", ".*a.{900}"),
    "^" + "(" * 3000 + "a" + ")" * 3000 + "$",
)
COUNTS = (0, 1, 1, 2, 2, 3, 5)
HUGE_COUNTS = (1899, 1900, 1999, 2000, 10**5, 2**31, 2**64)
BOUNDS = (-1000, -105, -1, 0, 0, 1, 5, 10, 99, 100, 105, 115, 1000, 0.25, 0.3, 2.5)
HUGE_BOUNDS = (2**31 - 1, 2**31, -(2**31), 10**9, 10**12, 2**63 - 1, -(2**63), 10**30, 1e308, -1e308)
MALFORMED: tuple[Schema, ...] = (
    *(
        {"type": "strng"},
        {"type": []},
        {"required": "a"},
        {"minLength": -1},
        {"properties": []},
        {"anyOf": []},
    ),
    *({"enum": 3}, {"items": 3}, {"multipleOf": 0}, {"maxItems": "2"}, {"format": 1}, {"$ref": 1}),
    *({"pattern": text} for text in ("^*a$", "(", "[z-a]", "a{5,2}", "(?i)a", "\\")),
    *(
        {"$ref": target}
        for target in ("#/nowhere", "#anchor", "https://schemas.invalid/a.json", "other.json")
    ),
)


def random_schema(rng: random.Random) -> Schema:
    """Any schema: most are valid, and some of those are unsatisfiable or hazardous."""
    roll = rng.random()
    if roll < 0.12:
        return {"type": "object", "properties": {"a": dict(rng.choice(MALFORMED))}, "required": ["a"]}
    if roll < 0.27:
        return rng.choice(HAZARDS)(rng)
    return valid_schema(rng)


def valid_schema(rng: random.Random) -> Schema:
    """A schema that is valid under draft 2020-12, though perhaps no value satisfies it."""
    return _schema(rng, 3, nested=False) | {"$defs": {"node": _object(rng, 2)}}


def random_pattern(rng: random.Random, depth: int = 2) -> str:
    return "^" * (rng.random() < 0.8) + _terms(rng, depth) + "$" * (rng.random() < 0.8)


def _terms(rng: random.Random, depth: int) -> str:
    def atom() -> str:
        if depth and rng.random() < 0.3:
            branches = "|".join(_terms(rng, depth - 1) for _ in range(rng.randint(1, 3)))
            return rng.choice(["(", "(?:"]) + branches + ")"
        return rng.choice(ATOMS)

    return "".join(atom() + rng.choice(QUANTIFIERS) for _ in range(rng.choice([0, 1, 1, 2, 2, 3])))


def _some(rng: random.Random, chance: float, **makers: Callable[[], Any]) -> Schema:
    return {keyword: make() for keyword, make in makers.items() if rng.random() < chance}


def _count(rng: random.Random) -> int:
    return rng.choice(HUGE_COUNTS if rng.random() < 0.06 else COUNTS)


def _name(rng: random.Random) -> str:
    return rng.choice(ODD_NAMES if rng.random() < 0.15 else NAMES)


def _schema(rng: random.Random, depth: int, nested: bool = True) -> Any:
    """Only a nested schema refers to the root, so that no circle of bare references arises."""
    roll = rng.random()
    if nested and roll < 0.1:
        return rng.choice([True, False, {"$ref": "#"}, {"$ref": "#/$defs/node"}, {"$ref": "#/$defs/node"}])
    if not depth or roll < 0.4:
        return rng.choice([_string, _string, _number, _number, _constant])(rng)
    if roll < 0.8:
        return rng.choice([_object, _object, _array])(rng, depth)
    parts = [_schema(rng, depth - 1, nested=False) for _ in range(rng.randint(1, 3))]
    keyword = rng.choice(["anyOf", "anyOf", "oneOf", "allOf", "allOf", "not", "if"])
    if keyword == "if":
        return _object(rng, depth) | dict(zip(["if", "then", "else"], parts, strict=False))
    return {keyword: parts[0] if keyword == "not" else parts}


def _string(rng: random.Random) -> Schema:
    return {"type": rng.choice(["string", "string", ["string", "null"]])} | _some(
        rng,
        0.3,
        pattern=lambda: random_pattern(rng),
        format=lambda: rng.choice(FORMATS),
        minLength=lambda: _count(rng),
        maxLength=lambda: _count(rng) * rng.choice([1, 2, 12]),
    )


def _number(rng: random.Random) -> Schema:
    def bound() -> float:
        return rng.choice(HUGE_BOUNDS if rng.random() < 0.15 else BOUNDS)

    return (
        {"type": rng.choice(["integer", "integer", "number"])}
        | _some(rng, 0.4, minimum=bound, maximum=bound)
        | _some(rng, 0.12, exclusiveMinimum=bound, exclusiveMaximum=bound)
        | _some(rng, 0.15, multipleOf=lambda: rng.choice([1, 2, 5, 0.5, 0.01]))
    )


def _constant(rng: random.Random) -> Schema:
    choices = [{"const": rng.choice(VALUES)}, {"enum": rng.sample(VALUES, 4)}, {"type": "boolean"}, {}]
    return rng.choice(choices) | _some(rng, 0.15, minLength=lambda: 1, description=lambda: "A value.")


def _object(rng: random.Random, depth: int) -> Schema:
    properties = {_name(rng): _schema(rng, depth - 1) for _ in range(rng.randint(0, 3))}
    required = [name for name in dict.fromkeys([*properties, _name(rng)]) if rng.random() < 0.4]
    return (
        {"type": "object", "properties": properties, "required": required}
        | _some(rng, 0.4, additionalProperties=lambda: rng.choice([False, True, _schema(rng, depth - 1)]))
        | _some(
            rng,
            0.04,
            patternProperties=lambda: {random_pattern(rng, 0): _schema(rng, depth - 1)},
            minProperties=lambda: _count(rng),
            maxProperties=lambda: _count(rng),
            propertyNames=lambda: {"maxLength": 4},
            dependentRequired=lambda: {_name(rng): [_name(rng)]},
            unevaluatedProperties=lambda: False,
        )
    )


def _array(rng: random.Random, depth: int) -> Schema:
    return (
        {"type": "array"}
        | _some(rng, 0.8, items=lambda: _schema(rng, depth - 1))
        | _some(rng, 0.3, minItems=lambda: _count(rng), maxItems=lambda: _count(rng))
        | _some(rng, 0.2, prefixItems=lambda: [_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))])
        | _some(rng, 0.07, uniqueItems=lambda: True, contains=lambda: _constant(rng))
    )


def _holding(**properties: Any) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def overlapping_recursion(rng: random.Random) -> Schema:
    """Alternatives that differ only after their recursive part."""
    itself = {"$ref": "#"}
    objects = [_holding(left=itself, op={"const": sign}) for sign in "+-*"[: rng.randint(2, 3)]]
    arrays = [{"type": "array", "items": itself, "maxItems": most} for most in (2, 3)]
    return {"anyOf": [*rng.choice([objects, arrays]), {"type": "null"}]}


def overlapping_levels(rng: random.Random) -> Schema:
    """Every value goes through all levels, and each level doubles the ways to read it."""
    levels = rng.randint(20, 30)
    definitions: Schema = {f"l{levels}": {"type": "null"}}
    for level in range(levels):
        inner = {"$ref": f"#/$defs/l{level + 1}"}
        definitions[f"l{level}"] = {"anyOf": [_holding(a=inner, b={"const": bit}) for bit in (0, 1)]}
    return {"$ref": "#/$defs/l0", "$defs": definitions}


def doubling_references(rng: random.Random) -> Schema:
    keyword, levels = rng.choice(["allOf", "anyOf"]), rng.choice([8, 60])
    definitions = {f"l{n}": {keyword: [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/l0", "$defs": definitions | {f"l{levels}": {"type": "boolean"}}}


def endless(rng: random.Random) -> Schema:
    itself = {"$ref": "#"}
    return rng.choice([itself, {"anyOf": [itself, {"type": "null"}]}, _holding(next=itself)])


def deep(rng: random.Random) -> Schema:
    schema: Schema = {"type": "boolean"}
    for _ in range(rng.choice([40, 90, 150])):
        schema = {"type": "array", "items": schema, "minItems": 1}
    return schema


def wide(rng: random.Random) -> Schema:
    names = [f"{rng.choice(NAMES)}{n}" for n in range(rng.choice([60, 600, 3000]))]
    return rng.choice(
        [
            {"enum": names},
            {"anyOf": [_holding(kind={"const": name}) for name in names]},
            {"properties": {name: {"type": "boolean"} for name in names}, "additionalProperties": True},
            {"allOf": [{"anyOf": [{"required": [name]}, {"required": ["a"]}]} for name in names[:60]]},
        ]
    )


def hostile_pattern(rng: random.Random) -> Schema:
    return _holding(a={"type": "string", "pattern": rng.choice(HOSTILE_PATTERNS)})


HAZARDS = (
    overlapping_recursion,
    overlapping_levels,
    doubling_references,
    endless,
    deep,
    wide,
    hostile_pattern,
)
