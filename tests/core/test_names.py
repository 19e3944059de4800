import fnmatch
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.names import Names

ALIASES = {
    "large": ["claude-*", "llama3:*"],
    "small": ["claude-*haiku*", "*-mini", "opus[1m]"],
    "coder": ["claude-haiku-3", "gpt-5*"],
    "claude-local": [],
    "rest": ["*"],
}


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("claude-opus-4-1", "large"),
        ("CLAUDE-Haiku-4-5:latest", "small"),
        ("claude-haiku-3", "coder"),
        ("claude-local", "claude-local"),
        ("gpt-5-mini", "coder"),
        ("o4-mini", "small"),
        ("llama3:latest", "large"),
        ("llama3:8b", "large"),
        ("opus[1m]", "small"),
        ("opus1", "rest"),
        ("x" * 201, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_most_specific_claim_wins_in_any_order(name, model):
    assert {Names(dict(order)).find(name) for order in itertools.permutations(ALIASES.items())} == {model}


@pytest.mark.parametrize(
    ("label", "models"),
    [
        ("claude-*", {"large", "small", "coder", "claude-local"}),
        ("claude-opus-4-1", {"large"}),
        ("GPT-*", {"coder"}),
        ("qwen-*", set()),
    ],
)
def test_what_a_grant_covers(label, models):
    assert Names(ALIASES).granted(frozenset({label})) == models


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.text("ab*", min_size=1, max_size=6), st.text("ab", min_size=1, max_size=8))
def test_a_pattern_matches_as_in_a_shell(pattern, name):
    assert bool(Names({"model": [pattern]}).find(name)) == fnmatch.fnmatchcase(name, pattern)


def test_many_stars_do_not_backtrack():
    assert Names({"model": ["*a" * 90 + "*b*"]}).find("a" * 200) is None
