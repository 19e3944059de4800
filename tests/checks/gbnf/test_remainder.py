"""The remainder of a grammar takes exactly what may follow the text."""

from itertools import product

import pytest

from gateway.checks.gbnf import matches
from gateway.checks.gbnf.remainder import remainder

TEXTS = ["".join(each) for length in range(5) for each in product("ab", repeat=length)]


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "ab" | "abba" | "b"',
        'root ::= "a" root "b" | ""',
        'root ::= ("a" | "ab"){2,3} [ab]?',
        'root ::= (x "b"?)+\nx ::= [^b]{1,2}',
        'root ::= "a" root | "b" .*',
    ],
)
def test_a_text_and_a_sentence_of_its_remainder_make_a_sentence(grammar):
    for start in TEXTS[:15]:
        rest = remainder(grammar, start)
        for text in TEXTS:
            assert bool(rest and matches(rest, text)) == matches(grammar, start + text), (start, text)


def test_a_grammar_that_names_tokens_has_none():
    assert remainder('root ::= "a" <[7]>', "a") is None
