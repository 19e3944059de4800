"""Anthropic's Messages: the chat that a request becomes, and the message that its answer becomes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.dialects.anthropic.request import translate
from gateway.dialects.chat import Chat
from gateway.dialects.translation import UNREAD_FILE
from tests.support.translated import play, read, refusal

HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"name": "a", "input_schema": {"type": "object"}, "strict": True}, {"name": "b"}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]}
ARRAY = {"type": "json_schema", "schema": {"type": "array"}}


def request(*blocks, **fields):
    return {"messages": [{"role": "user", "content": list(blocks)} if blocks else HELLO]} | fields


def answer(body=None, **said):
    """The whole message, once its stream has proved well-formed and says the same."""
    (first, *middle, verdict, last), whole = play(translate, body or request(), **said)
    assert [each["type"] for each in (first, verdict, last)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    texts, stopped = [], []
    for event in middle:
        texts += [""] if event["type"] == "content_block_start" else []
        assert event["index"] == len(texts) - 1 == len(stopped)
        texts[-1] += event.get("delta", {}).get("text", "") + event.get("delta", {}).get("thinking", "")
        stopped += [event["index"]] if event["type"] == "content_block_stop" else []
    assert len(stopped) == len(texts)
    assert texts == [block.get("text") or block.get("thinking", "") for block in whole["content"]]
    assert verdict["delta"].items() <= whole.items() and verdict["usage"] == whole["usage"]
    return whole


@pytest.mark.parametrize(
    ("choice", "offered", "may_call", "must_call"),
    [
        (None, ["a", "b"], True, False),
        ({"type": "any"}, ["a", "b"], True, True),
        ({"type": "tool", "name": "b"}, ["b"], True, True),
        ({"type": "none"}, ["a", "b"], False, False),
    ],
)
def test_the_backend_may_call_only_what_was_chosen(choice, offered, may_call, must_call):
    body = request(tools=[SEARCH, *TOOLS], tool_choice=choice)
    assert translate(body).dropped == ["web_search"]
    body, found, *_ = read(translate, body)
    assert [tool["function"]["name"] for tool in body["tools"]] == list(found.tools) == offered
    assert (found.may_call, found.must_call) == (may_call, must_call)
    assert all(site.strict == (name == "a") for name, site in found.tools.items())


@pytest.mark.parametrize(
    "fields",
    [{"output_config": {"format": ARRAY}}, {"output_format": ARRAY}, {"json_schema": ARRAY["schema"]}],
)
def test_an_output_schema_is_a_constraint(fields):
    assert read(translate, request(**fields)).constraints.output.schema == ARRAY["schema"]


@pytest.mark.parametrize(("fields", "limit"), [({}, 4096), ({"max_tokens": 9}, 9)])
def test_the_limit_is_the_requests_or_llama_servers_default(fields, limit):
    assert translate(request(**fields)).body["max_tokens"] == limit


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (request({"type": "text", "text": 1}), "messages[0].content[0].text"),
        (request({"type": "document", "source": {"type": "base64"}}), "messages[0].content[0]"),
        (request({"type": "image", "source": {"type": "file"}}), "messages[0].content[0].source.type"),
        (request(system=7), "system"),
        (request(tool_choice="auto"), "tool_choice"),
        (request(tools=[SEARCH], tool_choice={"type": "tool", "name": "web_search"}), "tool_choice"),
        (request(tools=[TOOLS[0], TOOLS[0]]), "tools"),
        (request(output_config={"effort": "utmost"}), "output_config.effort"),
    ],
)
def test_bad_input_names_its_field(body, param):
    error = refusal(translate, body)
    assert (error.status, error.details["param"]) == (400, param)


def test_media_is_found_inside_tool_results_too():
    inline = {"type": "image", "source": {"type": "base64", "data": "AA=="}}
    linked = {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}
    body = request(inline, {"type": "tool_result", "tool_use_id": "1", "content": [linked]})
    assert {"data:image/jpeg;base64,AA==", "https://example.invalid/a.png"} <= set(
        read(translate, body).media
    )


@pytest.mark.parametrize(
    ("blocks", "text"),
    [
        ([{"type": "text", "text": text} for text in ("", "One", "", "Two")], "One\n\nTwo"),
        ([{"type": "document", "source": {"type": "text", "data": "Minutes"}}], "Minutes"),
        (
            [{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "b"}]}],
            "The tool b can now be called.",
        ),
        ([{"type": "tool_result", "is_error": True}], "[The tool failed.]"),
        ([{"type": "tool_result", "is_error": True, "content": "a.txt"}], "[The tool failed.]\na.txt"),
    ],
)
def test_blocks_reach_the_model_as_text(blocks, text):
    assert [each["content"] for each in read(translate, request(*blocks)).body["messages"]] == [text]


def test_a_file_that_a_tool_returned_becomes_a_note():
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}
    body = read(translate, request({"type": "tool_result", "content": [pdf]}, pdf)).body
    assert [each["content"] for each in body["messages"]] == [UNREAD_FILE] * 2


def test_the_blocks_of_a_system_prompt_do_not_run_together():
    texts = ("x-anthropic-billing-header: cch=a5145;", "Be brief", "Be kind")
    body = translate(request(system=[{"type": "text", "text": text} for text in texts])).body
    assert body["messages"][0]["content"] == "Be brief\nBe kind"


def test_claude_codes_stamp_does_not_reach_the_prompt():
    stamped = [{"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=a5145;Be brief."}]
    one, other = (translate(request(system=each)).body for each in (stamped, "Be brief."))
    assert one == other != translate(request(system="Be long.")).body


def test_shortening_keeps_a_result_with_its_call():
    messages = [HELLO, CALL, RESULT, HELLO | {"content": "Again"}, CALL, RESULT]
    body = read(translate, {"messages": messages}).body
    assert Chat().shortened(body, 1) == read(translate, {"messages": messages[3:]}).body
    assert Chat().shortened(body, 2) is None


def test_a_continuation_extends_the_clients_own_prefill():
    body = {"messages": [HELLO, {"role": "assistant", "content": [{"type": "text", "text": "Hi"}]}]}
    continued = Chat().continued(read(translate, body).body, " you")
    assert continued["messages"] == [HELLO, {"role": "assistant", "content": "Hi you"}]
    assert Chat().continued(read(translate, {"messages": [HELLO, CALL]}).body, "x") is None


@pytest.mark.parametrize(("banned", "calls"), [(False, 2), (True, 1)])
def test_parallel_calls_can_be_disabled(banned, calls):
    body = request(tool_choice={"type": "auto", "disable_parallel_tool_use": banned})
    assert len(answer(body, calls=[("a", "{}")] * 2)["content"]) == calls


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({"stop_sequence": "END"}, ("stop_sequence", "END")),
        ({}, ("end_turn", None)),
        ({"calls": [("a", "{}")]}, ("tool_use", None)),
        ({"stop_sequence": "END", "finish_reason": "length"}, ("max_tokens", None)),
    ],
)
def test_the_stop_reason_is_anthropics(said, expected):
    whole = answer(**said)
    assert (whole["stop_reason"], whole["stop_sequence"]) == expected


TEXTS = st.lists(st.sampled_from(["a", "\n\n", '"', "é", "message_delta", 'error":']), max_size=3)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(TEXTS, TEXTS, st.integers(0, 2))
def test_any_answer_becomes_its_blocks(thoughts, words, calls):
    expected = [{"type": "thinking", "thinking": "".join(thoughts), "signature": ""}] if thoughts else []
    expected += [{"type": "text", "text": "".join(words)}] if words else []
    expected += [
        {"type": "tool_use", "id": f"call{at}", "name": "a", "input": {"x": 1}} for at in range(calls)
    ]
    whole = answer(thoughts=thoughts, words=words, calls=[("a", '{"x":', "1}")] * calls)
    assert whole["content"] == expected
    assert whole["usage"] == {"input_tokens": 7, "cache_read_input_tokens": 3, "output_tokens": 4}


def test_a_compaction_stands_for_what_came_before_it():
    summary, failed = ({"type": "compaction", "content": each} for each in ("We chose oak.", None))
    history = [HELLO, {"role": "assistant", "content": [summary]}, {"role": "assistant", "content": [failed]}]
    system, said, hello = read(translate, {"system": "Be brief.", "messages": [*history, HELLO]}).body[
        "messages"
    ]
    assert (system["content"], said["content"].endswith("We chose oak."), hello) == ("Be brief.", True, HELLO)


def test_system_messages_change_the_tools_and_the_effort():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    gone = [change("removal", type="tool_reference", name=name) for name in "ab"]
    back = change("addition", type="tool_reference", name="b")
    new = change("addition", type="tool_definition", definition={"name": "c"})
    effort = {"role": "system", "output_config": {"effort": "max"}}
    once = {"role": "system", "content": "Only for that turn.", "clear_at": "next_user_message"}
    asked = {"tools": TOOLS, "output_config": {"effort": "low"}}
    body, found, *_ = read(
        translate, asked | {"messages": [HELLO, once, *gone, back, new, effort, HELLO, once]}
    )
    assert (list(found.tools), body["reasoning_effort"]) == (["b", "c"], "max")
    assert [each["role"] for each in body["messages"]] == ["user", "user", "system"]


@pytest.mark.parametrize(("finish", "stopped"), [("tool_calls", [0, 1]), ("length", [0])])
def test_arguments_flow_and_a_cut_call_is_not_closed(finish, stopped):
    calls = [("a", "{}"), ("b", '{"x":', "1}")]
    events, _ = play(translate, request(tools=TOOLS), calls=calls, finish_reason=finish)
    assert [each["delta"]["partial_json"] for each in events if "partial_json" in str(each)] == [
        "{}",
        '{"x":',
        "1}",
    ]
    assert [each["index"] for each in events if each["type"] == "content_block_stop"] == stopped
