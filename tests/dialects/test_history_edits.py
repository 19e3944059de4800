"""Whatever edits a template needs, no text is lost and the history that was given is not changed."""

import copy
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.backend.template_probe import probe_template
from gateway.dialects.chat import Chat
from gateway.dialects.history_edits import HISTORY_EDITS, edited
from gateway.dialects.history_edits.base import Probe, history_edit
from tests.e2e.test_histories import history

TURNS = st.lists(st.sampled_from([*"SDUAEL", "CT", "XT", "PTT", "CST"]), min_size=1, max_size=7)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TURNS, st.sets(st.sampled_from([each.name for each in HISTORY_EDITS])))
def test_every_text_is_kept_once(turns, names):
    messages = Chat().read({"messages": history("".join(turns))}).body["messages"]
    before = copy.deepcopy(messages)
    after, changes = edited(messages, names)
    words = [sorted(re.findall(r"alpaca\d+x", str(each))) for each in (before, after)]
    assert messages == before and words[0] == words[1]
    assert set(changes) <= names and bool(changes) == (after != before)


async def test_a_new_edit_is_probed_for_once_it_is_listed():
    @history_edit(Probe(99, "UUU"))
    def turn_between(messages):
        return [each for message in messages for each in (message, {"role": "assistant", "content": ""})]

    async def render(body):
        roles = "".join(each["role"][0] for each in body["messages"])
        return "" if "uuu" in roles else str(body)

    assert (await probe_template(render, "")).edits == set()
    HISTORY_EDITS.append(turn_between)
    try:
        assert (await probe_template(render, "")).edits == {"turn-between"}
    finally:
        HISTORY_EDITS.pop()


def test_a_system_message_after_a_result_opens_no_users_turn():
    loop = [{"role": "assistant", "tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "ok"}]
    count = {"role": "system", "content": "9 tokens left"}
    history, _ = edited(
        [{"role": "user", "content": "Go"}, *loop, count, *loop, count], {"late-system-as-user"}
    )
    assert [each["role"] for each in history] == ["user", "assistant", "tool", "assistant", "tool"]
    assert history[2]["content"] == history[4]["content"] == "ok\n\n<system>\n9 tokens left\n</system>"
