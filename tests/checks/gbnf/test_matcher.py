import itertools
import random
import re

import pytest

from gateway.checks.gbnf import matches
from gateway.checks.gbnf.samples import match_samples, spell_tokens, token_ids
from tests.support.grammars import ladder


def random_expression(rng: random.Random, depth: int = 0) -> tuple[str, str]:
    """The same language as GBNF and as a regular expression."""
    if depth == 3 or rng.random() < 0.2:
        return rng.choice([('"a"', "a"), ('"ab"', "ab"), ("[^a]", "[^a]"), (".", "."), ('""', "")])
    (left, left_re), (right, right_re) = (random_expression(rng, depth + 1) for _ in range(2))
    joint = rng.choice([" ", "|"])
    count = rng.choice(["", "", "*", "+", "?", "{2}", "{1,3}", "{2,}"])
    return f"({left}{joint}{right}){count}", f"(?:{left_re}{joint.strip()}{right_re}){count}"


def test_it_agrees_with_regular_expressions():
    samples = ["".join(chars) for length in range(5) for chars in itertools.product("ab", repeat=length)]
    for seed in range(150):
        gbnf, pattern = random_expression(random.Random(seed))
        verdicts = [result["valid"] for result in match_samples(f"root ::= {gbnf}", samples)]
        assert verdicts == [bool(re.fullmatch(pattern, sample)) for sample in samples], gbnf


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= ("(" root ")")*', "(()())()", "(()"),
        ('root ::= "a" root "a" | "b" root "b" | ""', "abba", "abab"),
        ('root ::= root "a" | "b"', "baa", "ab"),
        ('root ::= ("a" root)?', "a" * 20_000, "a" * 20_000 + "b"),
        (ladder(40, '{next} "a" | {next} "b"'), "x" + "ab" * 20, "x" + "ab" * 19),
        ('\ufeffroot ::= "a"\r\nroot ::= [日-本] "\\U0001F600"\r\n', "本😀", "a"),
    ],
    ids=["nested", "palindrome", "left recursion", "long", "ambiguous", "last definition"],
)
def test_it_matches_whole_sentences_only(grammar, good, bad):
    assert matches(grammar, good)
    assert not matches(grammar, bad)


def test_a_mismatch_says_where_and_what_was_expected():
    assert match_samples('root ::= "id" [0-9]', ["id7", "idx", "i", "id77"]) == [
        {"valid": True},
        {"valid": False, "position": 2, "message": "expected '0' to '9', found 'x'"},
        {"valid": False, "position": 1, "message": "expected 'd', found the end of the text"},
        {"valid": False, "position": 3, "message": "expected the end of the text, found '7'"},
    ]


def test_tokens_are_matched_by_their_text():
    grammar = 'root ::= <think> !<[9]>* <[9]> "<[8]>" # <[7]>'
    assert token_ids(grammar) == {9}
    assert matches(spell_tokens(grammar, {9: "</think>"}), "<think>hm</think><[8]>")
