"""OpenAI's Responses: the chat that a request becomes, and the response that its answer becomes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import omit
from openai._models import construct_type
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.core.errors import Code
from gateway.dialects.chat import Chat
from gateway.dialects.custom_tools import FreeText
from gateway.dialects.responses.request import translate
from gateway.dialects.translation import UNREAD_FILE
from tests.support.translated import play, read, refusal

PATCH = {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: hunk+"}}
MAIL = {"type": "namespace", "name": "mcp__mail__", "tools": [{"type": "function", "name": "count"}]}
HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "name": "a"}, {"type": "function", "name": "b", "strict": False}]
CALL = {"type": "function_call", "call_id": "1", "name": "a", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "ok"}
FORMAT = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "array"}}}


def request(*items, **fields):
    return {"input": list(items) or "Hello"} | fields


def answer(body=None, **said):
    """The whole response, once the SDK has followed its stream."""
    streamed, plain = play(translate, body or request(), **said)
    state = ResponseStreamState(input_tools=[], text_format=omit)
    for event in streamed:
        state.handle_event(construct_type(type_=ResponseStreamEvent, value=event))
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    whole = streamed[-1]["response"]
    assert streamed[-1]["type"] == f"response.{plain['status']}"
    assert [each["item"] for each in streamed if each["type"] == "response.output_item.done"] == whole[
        "output"
    ]
    deltas = [event for event in streamed if "delta" in event]
    said = ["".join(each["delta"] for each in deltas if each["output_index"] == at) for at in range(9)]
    assert texts(whole) == texts(plain) == said[: len(whole["output"])]
    return whole


def texts(response):
    return [
        item.get("arguments") or item.get("input") or item["content"][0]["text"]
        for item in response["output"]
    ]


def test_text_format_is_put_where_the_backend_reads_it():
    body, found, *_ = read(translate, request(text=FORMAT))
    assert translate(request(text=FORMAT)).names[found.output.param] == "text.format.schema"
    assert body["response_format"]["json_schema"]["schema"] == found.output.schema == {"type": "array"}


@pytest.mark.parametrize(
    ("choice", "offered", "mode"),
    [
        ("auto", ["patch", "mcp__mail__count", "a", "b"], "auto"),
        ({"type": "function", "name": "b"}, ["b"], "required"),
        ({"type": "custom", "name": "patch"}, ["patch"], "required"),
        ({"type": "allowed_tools", "mode": "auto", "tools": [TOOLS[0], {"type": "mcp"}]}, ["a"], "auto"),
    ],
)
def test_the_backend_is_offered_only_what_may_be_called(choice, offered, mode):
    body = request(tools=[{"type": "web_search"}, PATCH, MAIL, *TOOLS], tool_choice=choice)
    assert translate(body).dropped == ["web_search"]
    body, found, *_ = read(translate, body)
    assert [tool["function"]["name"] for tool in body["tools"]] == list(found.tools) == offered
    assert (body["tool_choice"], found.must_call) == (mode, mode == "required")
    assert all(site.strict == (name != "b") for name, site in found.tools.items())


def test_custom_and_namespaced_calls_go_out_and_come_back_as_they_were():
    tools = {"type": "additional_tools", "role": "developer", "tools": [PATCH, MAIL]}
    calls = [("patch", '{"input":"swap"}'), ("mcp__mail__count", "{}")]
    patch, count = output = answer(request(tools, HELLO), calls=calls)["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", "swap")
    assert (count["type"], count["namespace"], count["name"]) == ("function_call", "mcp__mail__", "count")
    body = read(translate, request(tools, HELLO, *output, tools)).body
    assert [tuple(each["function"].values()) for each in body["messages"][-1]["tool_calls"]] == calls
    assert "start: hunk+" in body["tools"][0]["function"]["description"]


def test_the_model_can_search_for_tools_on_the_client_and_is_offered_what_it_finds():
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    streamed, plain = play(translate, request(tools=[search]), calls=[("tool_search", '{"query":"mail"}')])
    call = streamed[-2]["item"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "mail"})
    assert [each["type"] for each in plain["output"]] == ["tool_search_call"]
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [MAIL]}
    body = read(translate, request(HELLO, call, found, call, found, tools=[search])).body
    assert [each["function"]["name"] for each in body["tools"]] == ["tool_search", "mcp__mail__count"]
    *_, asked, answered = body["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "tool_search", "arguments": '{"query":"mail"}'}
    assert answered["content"] == "The tool mcp__mail__count can now be called."
    assert translate(request(tools=[{"type": "tool_search"}])).dropped == ["tool_search"]


def test_a_namespaces_description_reaches_the_model_once():
    namespace = MAIL | {
        "description": "Never send twice.",
        "tools": [TOOLS[0] | {"description": "A"}, TOOLS[1]],
    }
    again = {"type": "additional_tools", "tools": [namespace]}
    tools = read(translate, request(again, HELLO, again)).body["tools"]
    assert [each["function"]["description"] for each in tools] == ["Never send twice.\n\nA", ""]


def test_a_file_that_a_tool_returned_becomes_a_note():
    result = RESULT | {"output": [{"type": "input_file", "file_data": "JVBE"}]}
    assert read(translate, request(HELLO, CALL, result)).body["messages"][-1]["content"] == UNREAD_FILE


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        (request(conversation="conv_1"), "conversation"),
        (request(background=True), "background"),
        (request(n=2), "n"),
        (request({"type": "mesage", "content": "x"}), "input[0].type"),
        (request({"role": "robot", "content": "x"}), "input[0].role"),
        (request({"role": "user", "content": [{"type": "input_file"}]}), "input[0].content"),
        (request(CALL | {"arguments": {"x": 1}}), "input[0].arguments"),
        (request(text={"format": {"type": "json_schema"}}), "text.format.schema"),
        (request(text={"format": {"type": "grammar"}}), "text.format.type"),
        (request(tools=[{"type": "web_search"}], tool_choice="required"), "tool_choice"),
        (request(tools=TOOLS, tool_choice={"type": "web_search"}), "tool_choice"),
    ],
)
def test_bad_input_names_its_field(body, param):
    error = refusal(translate, body)
    assert (error.status, error.details["param"]) == (400, param)


@pytest.mark.parametrize("other", [{"grammar": 'root ::= "a"'}, {"json_schema": {"type": "string"}}])
def test_a_second_constraint_is_a_conflict(other):
    assert refusal(translate, request(text=FORMAT, **other)).code is Code.CONFLICTING_CONSTRAINTS


def test_media_is_found_inside_tool_results_too():
    inline, linked = ([{"type": "input_image", "image_url": url}] for url in ("data:,", "file://a.png"))
    body = request({"role": "user", "content": inline}, CALL, RESULT | {"output": linked})
    assert {"data:,", "file://a.png"} <= set(read(translate, body).media)


def test_shortening_keeps_the_developers_message_and_a_result_with_its_call():
    items = [{"role": "developer", "content": "Be brief."}, HELLO, CALL, RESULT, HELLO, CALL, RESULT]
    body = read(translate, request(*items)).body
    assert Chat().shortened(body, 1) == read(translate, request(items[0], *items[4:])).body
    assert Chat().shortened(body, 2) is None


@pytest.mark.parametrize(("finish", "status"), [("stop", "completed"), ("length", "incomplete")])
def test_a_cut_answer_is_incomplete_and_one_that_ends_on_its_last_token_is_not(finish, status):
    whole = answer(request(max_output_tokens=4), words=["Hi"], finish_reason=finish)
    assert whole["status"] == whole["output"][0]["status"] == status
    assert whole["incomplete_details"] == (
        {"reason": "max_output_tokens"} if status == "incomplete" else None
    )


@pytest.mark.parametrize(
    ("fields", "echoed"),
    [
        ({}, ([], "auto", True)),
        ({"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False}, (["a", "b"], "none", False)),
    ],
)
def test_a_response_has_every_field_that_the_api_requires(fields, echoed):
    streamed, whole = play(translate, request(**fields), words=["Hi"])
    for response in map(Response.model_validate, (streamed[0]["response"], whole)):
        names = [tool.name for tool in response.tools]
        assert (names, response.tool_choice, response.parallel_tool_calls) == echoed
    assert response.usage.input_tokens_details.cached_tokens == 3


TEXTS = st.lists(st.sampled_from(["a", "\n\n", '"', "é", '.done"', 'error":']), max_size=3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(TEXTS, TEXTS, st.integers(0, 2))
def test_the_sdk_follows_any_answer(thoughts, words, calls):
    whole = answer(thoughts=thoughts, words=words, calls=[("a", "[", f"{at}]") for at in range(calls)])
    assert texts(whole) == ["".join(each) for each in (thoughts, words) if each] + [
        f"[{at}]" for at in range(calls)
    ]


def test_arguments_flow_and_a_cut_call_is_not_closed():
    calls = [("a", "{", "}"), ("patch", '{"in', 'put": "one\\', "ntw")]
    events, whole = play(translate, request(tools=[*TOOLS, PATCH]), calls=calls, finish_reason="length")
    assert [each["delta"] for each in events if "delta" in each] == ["{", "}", "one", "\ntw"]
    assert {each["output_index"] for each in events if each["type"].endswith(".done")} == {0}
    assert [each["status"] for each in whole["output"]] == ["completed", "incomplete"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text('a"\\u\n\té😀/'), st.booleans(), st.integers(1, 9))
def test_free_text_is_the_same_however_its_arguments_are_divided(text, escaped, size):
    arguments, decoder = json.dumps({"input": text, "other": "x"}, ensure_ascii=escaped), FreeText()
    assert "".join(decoder.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("shell", {"commands": ["ls"]}),
        ("local_shell", {"type": "exec", "env": {}, "command": ["ls"]}),
        ("apply_patch", {"type": "create_file", "path": "a", "diff": "+b"}),
    ],
)
def test_a_built_in_tools_call_goes_out_as_its_own_item_and_comes_back(tool, arguments):
    tools = [{"type": tool}, TOOLS[0]]
    events, whole = play(translate, request(tools=tools), calls=[(tool, *json.dumps(arguments)), ("a", "{}")])
    added = [each["item"] for each in events if each["type"] == "response.output_item.added"]
    assert [each.type for each in Response.model_validate(whole).output] == [f"{tool}_call", "function_call"]
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert arguments in done[0].values() and [each["id"] for each in added] == [each["id"] for each in done]
    body = read(translate, request(HELLO, *whole["output"], tools=tools, tool_choice={"type": tool})).body
    function = body["messages"][-1]["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"]), len(body["tools"])) == (tool, arguments, 1)


def written(tool, arguments, size, **finish):
    """The events of a built-in tool's call, once the SDK has followed them."""
    text = json.dumps(arguments)[: -4 if finish else None]
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    events, _ = play(translate, request(tools=[{"type": tool}]), calls=[(tool, *pieces)], **finish)
    state = ResponseStreamState(input_tools=[], text_format=omit)
    for event in events:
        state.handle_event(construct_type(type_=ResponseStreamEvent, value=event))
    return events[2:-1]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text('a",]\\\n😀', max_size=6), max_size=3), st.integers(1, 99))
def test_a_shells_commands_flow(commands, size):
    added, *events, done = written("shell", {"timeout_ms": 5, "commands": commands}, size)
    seen, ended = [], []
    for event in map(TypeAdapter(ResponseStreamEvent).validate_python, events):
        if event.type.endswith("delta"):
            seen[event.command_index] += event.delta
        else:
            (seen if event.type.endswith("added") else ended).append(event.command)
    assert added["item"]["action"] == {"commands": []}
    assert seen == ended == done["item"]["action"]["commands"] == commands


@pytest.mark.parametrize("size", [1, 7, 999])
def test_a_patchs_diff_flows_and_is_not_closed_if_it_is_cut(size):
    operation = {"type": "create_file", "path": 'a"diff":"', "diff": '+one\n+"two"\n'}
    added, *deltas, ended, done = written("apply_patch", operation, size)
    assert (added["item"]["operation"], done["item"]["operation"]) == (operation | {"diff": ""}, operation)
    assert "".join(each["delta"] for each in deltas) == ended["diff"] == operation["diff"]
    assert written("apply_patch", operation, size, finish_reason="length")[-1]["type"].endswith("diff.delta")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("local_shell", {"command": ["x" * 200]}), ("apply_patch", {"diff": "x" * 200, "path": "a"})],
)
def test_a_call_that_cannot_flow_shows_progress(tool, arguments):
    *progress, added, done = written(tool, arguments, 1)
    assert [each["type"] for each in progress] == ["response.in_progress"] * 3
    assert added["item"] | {"status": "completed"} == done["item"]


def test_a_shell_in_the_vendors_container_is_left_out():
    hosted = {"type": "shell", "environment": {"type": "container_auto"}}
    assert translate(request(tools=[hosted])).dropped == ["shell"]


@pytest.mark.parametrize(
    ("change", "offered"),
    [
        ({"remove": [TOOLS[0], {"type": "namespace", "name": MAIL["name"]}]}, ["b"]),
        ({"add": [{"definition": PATCH}]}, ["a", "b", "mcp__mail__count", "patch"]),
        ({"replace": [{"reference": TOOLS[1]}, {"definition": PATCH}]}, ["b", "patch"]),
    ],
)
def test_an_update_changes_the_tools_and_the_effort(change, offered):
    update = {"type": "configuration_update", "tools": change, "reasoning": {"effort": "high"}}
    body, found, *_ = read(
        translate, request(HELLO, update, tools=[*TOOLS, MAIL], reasoning={"effort": "low"})
    )
    assert (list(found.tools), body["reasoning_effort"]) == (offered, "high")


def test_endless_changes_of_many_tools_are_refused():
    tools = [{"type": "function", "name": str(at)} for at in range(1000)]
    updates = [{"type": "configuration_update", "tools": {"remove": [MAIL]}}] * 1000
    assert refusal(translate, request(HELLO, *updates, tools=tools)).code is Code.REQUEST_TOO_LARGE
