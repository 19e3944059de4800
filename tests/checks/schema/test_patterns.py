"""A translated pattern matches the JSON text of just the strings that verification accepts."""

import json
import random
import re
from itertools import product
from math import inf

import pytest

from gateway.checks.schema.document import load
from gateway.checks.schema.shapes import Conflict
from gateway.checks.schema.text import formats
from gateway.checks.schema.text.strings import translate
from tests.support.schemas import random_pattern

TEXTS = [
    *("".join(letters) for length in range(3) for letters in product('ab0-. "\\\né', repeat=length)),
    *("".join(letters) for length in range(3, 6) for letters in product("ab", repeat=length)),
]


def admits(pattern, text):
    return bool(re.fullmatch(pattern, json.dumps(text, ensure_ascii=False)[1:-1]))


def test_translation_agrees_with_verification():
    compared = 0
    for seed in range(600):
        rng = random.Random(seed)
        source = random_pattern(rng, depth=1 + seed % 2).replace(r"\p{Lu}", "b").replace("😀", "a")
        least, most = rng.choice([(0, inf), (0, inf), (2, inf), (0, 3), (2, 4)])
        validator = load(json.dumps({"pattern": source}).encode(), lenient=False).validator
        expected = [text for text in TEXTS if least <= len(text) <= most and validator.is_valid(text)]
        try:
            found = translate(source, least, most)
        except Conflict:
            assert expected == [], source
            continue
        if found is None:
            continue
        admitted = [text for text in TEXTS if admits(found.pattern, text)]
        if found.exact and found.holds_lengths:
            compared += 1
            assert admitted == expected, (source, least, most)
        assert set(admitted) >= set(expected), source
        if found.narrowed:
            assert {text for text in TEXTS if admits(found.narrowed, text)} <= set(expected), source
    assert compared > 400


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date", "2000-02-29", "1900-02-29"),
        ("date-time", "2026-04-30T23:59:59.123456+02:00", "2026-04-31T00:00:00Z"),
        ("duration", "P1Y2M3DT4H", "P1S"),
        ("email", "first.last+tag@mail-host.example.com", "a..b@example.com"),
        ("ipv4", "192.168.0.255", "1.2.3.256"),
        ("ipv6", "2001:db8::8a2e:370:7334", "1::2::3"),
        ("uri", "https://user@example.com:8080/a%20b?q=1#top", "example.com/a b"),
        ("uri-reference", "../a?b", "a b"),
    ],
)
def test_a_format_becomes_a_pattern(name, good, bad):
    pattern = translate(formats.PATTERNS[name], 0, inf).pattern
    assert (admits(pattern, good), admits(pattern, bad)) == (True, False)
