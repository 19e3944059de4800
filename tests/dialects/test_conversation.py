import json
import tracemalloc

import pytest

from gateway.dialects.chat import Chat
from gateway.dialects.conversation import whole_arguments
from gateway.fleet.prefix import marks


def history(length):
    return [{"role": ("user", "assistant")[at % 2], "content": f"{at}"} for at in range(length)]


@pytest.mark.parametrize("length", [1, 3, 63, 127, 128, 129, 130, 131, 1001])
@pytest.mark.parametrize("added", [1, 2, 40])
def test_a_conversation_is_recognised_in_its_next_turn(length, added):
    before, after = (marks(Chat().read({"messages": history(n)}).parts) for n in (length, length + added))
    assert before[-1] in after[:-1] and before[0] == after[0]


def test_a_change_in_the_middle_makes_another_conversation():
    changed = history(1001)
    changed[500]["content"] = "005"
    one, other = (marks(Chat().read({"messages": each}).parts) for each in (history(1001), changed))
    assert one[-1].digest != other[-1].digest


def test_many_small_messages_take_little_memory():
    """Each result of orjson.dumps holds at least 4 KiB."""
    body = {"messages": history(20_000)}
    tracemalloc.start()
    try:
        Chat().read(body)
        assert tracemalloc.get_traced_memory()[1] < 300 * len(body["messages"])
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("keys", "parsed"), [(1000, True), (1100, False)])
def test_arguments_that_the_backend_would_take_long_to_parse_stay_text(keys, parsed):
    arguments = json.dumps({"nested": [dict.fromkeys(map(str, range(keys)), 0)]})
    assert (whole_arguments(arguments) == arguments) is parsed


def test_a_legacy_function_call_and_its_result_become_a_tool_call_and_its_result():
    function = {"name": "weather", "arguments": "{}"}
    legacy = [
        {"role": "assistant", "function_call": function},
        {"role": "function", "name": "weather", "content": "wet"},
    ]
    _, call, result = Chat().read({"messages": [*history(1), *legacy]}).body["messages"]
    assert call["tool_calls"] == [{"id": result["tool_call_id"], "type": "function", "function": function}]
    assert (result["role"], result["content"]) == ("tool", "wet")
