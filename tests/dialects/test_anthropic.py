"""Anthropic's Messages: what is read from a request, and how a stream is mended."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import Code, GatewayError
from gateway.dialects.answer import Carried, gather
from gateway.dialects.anthropic import CountTokens, Messages
from tests.support.typed import play

DIALECT = Messages()
HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"name": "a", "input_schema": {"type": "object"}, "strict": True}, {"name": "b"}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]}
OPENING = {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 5, "output_tokens": 0}}}


def request(*blocks, **fields):
    messages = [{"role": "user", "content": list(blocks)} if blocks else HELLO]
    return copy.deepcopy({"messages": messages} | fields)


def start(index, kind, **fields):
    return {"type": "content_block_start", "index": index, "content_block": {"type": kind} | fields}


def delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta"} | fields}


def call(index, arguments):
    return [
        start(index, "tool_use", id=f"call{index}", name="a"),
        delta(index, "input_json", partial_json=arguments),
    ]


def end(blocks, reason="end_turn", sequence=None):
    verdict = {"stop_reason": reason, "stop_sequence": sequence}
    return [
        *({"type": "content_block_stop", "index": index} for index in range(blocks)),
        {"type": "message_delta", "delta": verdict, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]


def answer(events, body=None, **options):
    """The whole message, once its stream has proved well-formed."""
    streamed, whole = play(DIALECT, body or request(), events, **options)
    first, *middle, verdict, last = streamed
    assert [first["type"], verdict["type"], last["type"]] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    started, stopped = 0, []
    for event in middle:
        if event["type"] == "content_block_start":
            assert event["index"] == started
            started += 1
        else:
            assert event["index"] < started and event["index"] not in stopped
            stopped += [event["index"]] if event["type"] == "content_block_stop" else []
    assert sorted(stopped) == list(range(len(whole["content"])))
    return whole


@pytest.mark.parametrize(
    ("choice", "offered", "must_call"),
    [
        (None, ["a", "b"], False),
        ({"type": "any"}, ["a", "b"], True),
        ({"type": "tool", "name": "b"}, ["b"], True),
        ({"type": "none"}, [], False),
    ],
)
def test_the_backend_is_offered_only_what_may_be_called(choice, offered, must_call):
    body = request(tools=[SEARCH, *TOOLS], tool_choice=choice)
    assert DIALECT.unoffered(body) == ["web_search"]
    for _ in range(2):
        body, found, *_ = DIALECT.read(body)
        assert [tool["name"] for tool in body.get("tools", ())] == list(found.tools) == offered
        assert found.must_call == must_call
        assert all(site.strict == (name == "a") for name, site in found.tools.items())


@pytest.mark.parametrize("dialect", [DIALECT, CountTokens()])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "output_config.format"),
        ({"output_format": {"type": "json_schema", "schema": {}}}, "output_format"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"json_schema": {}}, "json_schema"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
    ],
)
def test_a_constraint_that_the_backend_would_drop_is_refused(dialect, fields, param):
    with pytest.raises(GatewayError) as caught:
        dialect.read(request(**fields))
    assert (caught.value.code, caught.value.details["param"]) == (Code.UNSUPPORTED_BY_BACKEND, param)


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
    ],
)
def test_bad_input_names_its_field(body, param):
    with pytest.raises(GatewayError) as caught:
        DIALECT.read(body)
    assert (caught.value.status, caught.value.details["param"]) == (400, param)


def test_media_is_found_inside_tool_results_too():
    inline = {"type": "image", "source": {"type": "base64", "data": "AA=="}}
    linked = {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}
    body = request(inline, {"type": "tool_result", "tool_use_id": "1", "content": [linked]})
    assert DIALECT.read(body).media == ["data:", "https://example.invalid/a.png"]


def test_blocks_of_text_alone_are_joined_as_the_backend_would():
    texts = [{"type": "text", "text": text} for text in ("", "One", "", "Two")]
    body = request(*texts)
    body["messages"].append({"role": "assistant", "content": [texts[1], *CALL["content"]]})
    body = DIALECT.read(body).body
    assert [each["content"] for each in body["messages"]] == ["One\n\nTwo", [texts[1], *CALL["content"]]]


def test_a_plain_document_reaches_the_model_as_text():
    body = request({"type": "document", "source": {"type": "text", "data": "Minutes"}})
    body = DIALECT.read(body).body
    assert body["messages"][0]["content"] == "Minutes"


def test_claude_codes_stamp_does_not_change_the_prefix():
    systems = [
        f"x-anthropic-billing-header: cc_version=2; cch={stamp};Be brief." for stamp in ("a5145", "0b0b0")
    ]
    one, other = (DIALECT.read(request(system=[{"type": "text", "text": text}])).parts for text in systems)
    assert one == other != DIALECT.read(request(system="Be long.")).parts


def test_shortening_keeps_a_result_with_its_call():
    body = {"messages": [HELLO, CALL, RESULT, HELLO | {"content": "Again"}, CALL, RESULT]}
    assert DIALECT.shortened(body, 1)["messages"] == body["messages"][3:]
    assert DIALECT.shortened(body, 2) is None


def test_a_continuation_extends_the_clients_own_prefill():
    body = {"messages": [HELLO, {"role": "assistant", "content": [{"type": "text", "text": "Hi"}]}]}
    assert DIALECT.continued(body, " you")["messages"] == [HELLO, {"role": "assistant", "content": "Hi you"}]
    assert DIALECT.continued({"messages": [HELLO, CALL]}, "x") is None


def test_a_block_is_stopped_when_the_last_backend_had_nothing_to_add():
    events = [OPENING, start(0, "text", text=""), delta(0, "text", text="Hi"), *end(blocks=0)]
    whole = answer(events, carried=Carried("Hi", 3, 3))
    assert whole["content"] == [{"type": "text", "text": "Hi"}]
    assert whole["usage"] == {"input_tokens": 5, "output_tokens": 5}


def test_a_forced_call_is_the_first_block_though_prose_was_dropped_before_it():
    whole = answer([OPENING, start(0, "text", text=""), *call(1, "{}"), *end(2, "tool_use")])
    assert whole["content"] == [{"type": "tool_use", "id": "call1", "name": "a", "input": {}}]


@pytest.mark.parametrize(("banned", "calls"), [(False, 2), (True, 1)])
def test_parallel_calls_can_be_disabled(banned, calls):
    body = request(tool_choice={"type": "auto", "disable_parallel_tool_use": banned})
    assert (
        len(answer([OPENING, *call(0, "{}"), *call(1, "{}"), *end(2, "tool_use")], body)["content"]) == calls
    )


@pytest.mark.parametrize(
    ("hit", "cut", "expected"),
    [
        ("END", (), ("stop_sequence", "END")),
        ("<|of the template|>", (), ("end_turn", None)),
        ("END", {0}, ("max_tokens", None)),
    ],
)
def test_the_stop_reason_is_anthropics(hit, cut, expected):
    whole = answer([OPENING, *end(0, sequence=hit)], request(stop_sequences=["END"]), cut=cut)
    assert (whole["stop_reason"], whole["stop_sequence"]) == expected


def test_a_stream_without_its_last_event_has_not_finished():
    assert DIALECT.finishes(end(1)[:-1], request(), 1024) == {}


TEXTS = st.lists(st.sampled_from(["a", "\n\n", '"', "é", "message_delta", 'error":']), max_size=3)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(TEXTS, TEXTS, st.integers(0, 2), st.booleans())
def test_any_answer_survives_repeated_starts(thoughts, words, calls, repeat):
    events, expected = [OPENING], []
    for kind, texts, more in (("thinking", thoughts, {"signature": ""}), ("text", words, {})):
        for at, text in enumerate(texts):
            events += [start(len(expected), kind, **{kind: ""})] if repeat or not at else []
            events.append(delta(len(expected), kind, **{kind: text}))
        expected += [{"type": kind, kind: "".join(texts)} | more] if texts else []
    for index in range(len(expected), len(expected) + calls):
        events += call(index, '{"x":') + call(index, "1}")[not repeat :]
        expected.append({"type": "tool_use", "id": f"call{index}", "name": "a", "input": {"x": 1}})
    assert answer(events + end(len(expected)))["content"] == expected
    verified = gather(piece for event in events for piece in DIALECT.pieces(event))[0]
    assert [each.arguments for each in verified.calls] == ['{"x":1}'] * calls
