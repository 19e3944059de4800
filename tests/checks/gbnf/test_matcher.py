import cProfile
import itertools
import random
import re

import pytest

from gateway.checks.gbnf import matcher, matches
from gateway.checks.gbnf.lexer import clean
from gateway.checks.gbnf.samples import match_samples, spell_tokens, token_ids
from tests.support.grammars import ladder, well_formed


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


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (r'root ::= ([^\n]+ "\n"?)+ "\nEND"', lambda n: "ab" * n + "\ncd" * n + "\nEND"),
        ('root ::= ([a-z]+ " "?){1,20} "."', lambda n: "a" * n + "."),
        ('root ::= [0-9] ("+" root)*', lambda n: "1" + "+1" * n),
        ('root ::= "i" root ("e" root)? | "x"', lambda n: "i" * n + "x" + "ex" * n),
        ('root ::= "a" root "a" | ""', lambda n: "aa" * n),
    ],
    ids=["lines", "words", "operators", "dangling else", "palindrome"],
)
def test_ten_times_the_text_takes_about_ten_times_the_steps(grammar, text):
    def steps(sample):
        profile = cProfile.Profile()
        assert profile.runcall(matches, grammar, sample)
        return sum(entry.callcount for entry in profile.getstats())

    assert steps(text(300)) < 12 * steps(text(30))


def test_forgetting_its_states_changes_no_verdict(monkeypatch):
    samples = ["".join(chars) for chars in itertools.product("ab", repeat=6)]
    grammars = [well_formed(random.Random(seed), ['"a"', '"b"', "[ab]"]) for seed in range(20)]
    expected = [match_samples(clean(each), samples) for each in grammars]
    monkeypatch.setattr(matcher, "_REMEMBERED", 20)
    assert [match_samples(clean(each), samples) for each in grammars] == expected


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
