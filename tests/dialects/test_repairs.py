"""Whatever repairs a template needs, no text is lost and the history that was given is not changed."""

import copy
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.dialects.chat import Chat
from gateway.dialects.repairs import REPAIRS, repaired
from tests.e2e.test_histories import history

TURNS = st.lists(st.sampled_from([*"SDUAEL", "CT", "XT", "PTT", "CST"]), min_size=1, max_size=7)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TURNS, st.sets(st.sampled_from(list(REPAIRS))))
def test_every_text_is_kept_once(turns, names):
    messages = Chat().read({"messages": history("".join(turns))}).body["messages"]
    before = copy.deepcopy(messages)
    after, changes = repaired(messages, names)
    words = [sorted(re.findall(r"alpaca\d+x", str(each))) for each in (before, after)]
    assert messages == before and words[0] == words[1]
    assert set(changes) <= names and bool(changes) == (after != before)
