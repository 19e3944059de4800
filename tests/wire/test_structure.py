import json

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.wire import structure

TEXT = st.text('"\\[{,a', max_size=6)
VALUES = st.recursive(
    TEXT | st.none(), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3)
)


def by_recursion(value):
    if not isinstance(value, dict | list):
        return b""
    inner = value.values() if isinstance(value, dict) else value
    return (b"{" if isinstance(value, dict) else b"[") + b",".join(map(by_recursion, inner))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(VALUES, st.integers(1, 9))
def test_only_what_is_outside_strings_counts_wherever_the_steps_fall(value, step):
    usual, structure.STEP_BYTES = structure.STEP_BYTES, step
    try:
        assert b"".join(structure.punctuation(json.dumps(value).encode())) == by_recursion(value)
    finally:
        structure.STEP_BYTES = usual
