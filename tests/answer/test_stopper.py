"""Stop sequences are found however the text is cut into tokens, and no other text is lost."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.answer.stopper import Stopped, Stopper

TEXTS = st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=6)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS, TEXTS)
def test_the_text_ends_where_the_first_sequence_is_complete(tokens, sequences):
    stopper, choices = Stopper(sequences), []
    with contextlib.suppress(Stopped):
        for choice in [*({"delta": {"content": each}} for each in tokens), {"finish_reason": "length"}]:
            for event in stopper.take({"choices": [choice]}):
                choices += event["choices"]
    text, said = "".join(tokens), "".join(each.get("delta", {}).get("content", "") for each in choices)
    ends = [text.index(each) + len(each) for each in sequences if each in text]
    assert said + choices[-1].get("stop_sequence", "") == text[: min(ends, default=None)]
    assert choices[-1]["finish_reason"] == ("stop" if ends else "length")
