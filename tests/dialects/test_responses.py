"""OpenAI's Responses: what is read from a request, and how a stream is mended."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import omit
from openai._models import construct_type
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent

from gateway.core.errors import Code, GatewayError
from gateway.dialects.answer import Carried
from gateway.dialects.responses import Responses
from tests.support.typed import play

DIALECT = Responses()
HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "name": "a"}, {"type": "function", "name": "b", "strict": False}]
CALL = {"type": "function_call", "call_id": "1", "name": "a", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "ok"}
FORMAT = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "array"}}}
OPENING = {"type": "response.created", "response": {"id": "r", "created_at": 1, "model": "m"}}


def request(*items, **fields):
    return copy.deepcopy({"input": list(items) or "Hello"} | fields)


def delta(kind, text):
    return {"type": f"response.{kind}.delta", "item_id": kind, "delta": text}


def end(text="", **fields):
    output = [{"type": "message", "id": "last", "content": [{"text": text}]}] if text else []
    usage = {"input_tokens": 10, "output_tokens": 4}
    response = {"id": "r", "status": "completed", "output": output, "usage": usage} | fields
    return {"type": "response.completed", "response": response}


def answer(events, body=None, **options):
    """The whole response, once the SDK has followed its stream."""
    streamed, whole = play(DIALECT, body or request(), events, **options)
    state = ResponseStreamState(input_tools=[], text_format=omit)
    for event in streamed:
        state.handle_event(construct_type(type_=ResponseStreamEvent, value=event))
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    assert (streamed[-1]["type"], streamed[-1]["response"]) == (f"response.{whole['status']}", whole)
    assert [each["item"] for each in streamed if each["type"] == "response.output_item.done"] == whole[
        "output"
    ]
    deltas = [event for event in streamed if "delta" in event]
    said = ["".join(each["delta"] for each in deltas if each["output_index"] == at) for at in range(9)]
    assert texts(whole) == said[: len(whole["output"])]
    return whole


def texts(response):
    return [item.get("arguments") or item["content"][0]["text"] for item in response["output"]]


def test_text_format_is_put_where_the_backend_reads_it():
    body = request(text=FORMAT)
    assert DIALECT.read(body).constraints.output.param == "text.format.schema"
    body, found, *_ = DIALECT.read(body)
    assert found.output.path == ("response_format", "json_schema", "schema")
    assert body["response_format"]["json_schema"]["schema"] == found.output.schema == {"type": "array"}


@pytest.mark.parametrize(
    ("choice", "offered", "mode"),
    [
        ("auto", ["a", "b"], "auto"),
        ({"type": "function", "name": "b"}, ["b"], "required"),
        ({"type": "allowed_tools", "mode": "auto", "tools": [TOOLS[0], {"type": "mcp"}]}, ["a"], "auto"),
    ],
)
def test_the_backend_is_offered_only_what_may_be_called(choice, offered, mode):
    body = request(
        tools=[{"type": "web_search"}, {"type": "custom", "name": "patch"}, *TOOLS], tool_choice=choice
    )
    assert DIALECT.unoffered(body) == ["web_search", "patch"]
    for _ in range(2):
        body, found, *_ = DIALECT.read(body)
        assert [tool["name"] for tool in body["tools"]] == list(found.tools) == offered
        assert (body["tool_choice"], found.must_call) == (mode, mode == "required")
        assert all(site.strict == (name == "a") for name, site in found.tools.items())


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        (request(previous_response_id="resp_1"), "previous_response_id"),
        (request(background=True), "background"),
        (request(n=2), "n"),
        (request({"type": "item_reference", "id": "1"}), "input[0].type"),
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
    with pytest.raises(GatewayError) as caught:
        DIALECT.read(body)
    assert (caught.value.status, caught.value.details["param"]) == (400, param)


@pytest.mark.parametrize("other", [{"grammar": 'root ::= "a"'}, {"json_schema": {"type": "string"}}])
def test_a_second_constraint_is_a_conflict(other):
    with pytest.raises(GatewayError) as caught:
        DIALECT.read(request(text=FORMAT, **other))
    assert caught.value.code is Code.CONFLICTING_CONSTRAINTS


def test_media_is_found_inside_tool_results_too():
    inline, linked = ([{"type": "input_image", "image_url": url}] for url in ("data:,", "file://a.png"))
    body = request({"role": "user", "content": inline}, CALL, RESULT | {"output": linked})
    assert DIALECT.read(body).media == ["data:,", "file://a.png"]


def test_shortening_keeps_the_developers_message_and_a_result_with_its_call():
    body = request({"role": "developer", "content": "Be brief."}, HELLO, CALL, RESULT, HELLO, CALL, RESULT)
    body = DIALECT.read(body).body
    assert DIALECT.shortened(body, 1)["input"] == [body["input"][0], *body["input"][4:]]
    assert DIALECT.shortened(body, 2) is None


@pytest.mark.parametrize(
    ("limit", "options", "status"),
    [
        (5, {}, "completed"),
        (4, {}, "incomplete"),
        (5, {"n_ctx": 15}, "completed"),
        (5, {"n_ctx": 14}, "incomplete"),
        (5, {"cut": {0}}, "incomplete"),
    ],
)
def test_a_cut_answer_is_incomplete(limit, options, status):
    whole = answer(
        [OPENING, delta("output_text", "Hi"), end("Hi")], request(max_output_tokens=limit), **options
    )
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
    body, usage = request(**fields), {"input_tokens": 10, "output_tokens": 4, "total_tokens": 14}
    body = DIALECT.read(body).body
    last = end("Hi", usage=usage | {"input_tokens_details": {"cached_tokens": 3}})
    streamed, whole = play(DIALECT, body, [OPENING, delta("output_text", "Hi"), last])
    for response in map(Response.model_validate, (streamed[0]["response"], whole)):
        names = [tool.name for tool in response.tools]
        assert (names, response.tool_choice, response.parallel_tool_calls) == echoed
    assert response.usage.input_tokens_details.cached_tokens == 3


def test_a_front_keeps_its_nodes_verdict():
    assert answer([OPENING, end(incomplete_details=None)], n_ctx=14)["status"] == "completed"


@pytest.mark.parametrize(
    ("last", "carried", "expected"),
    [
        ("Hi you<", None, "Hi you<"),  # the parser held something back
        ("Hi", None, "Hi you"),  # text held back for a stop string was recovered
        (" you", Carried("Hi", 1, 1), "Hi you"),
        ("", Carried("Hi you", 2, 2), "Hi you"),
    ],
)
def test_the_final_text_is_what_the_deltas_add_up_to(last, carried, expected):
    events = [OPENING, delta("output_text", "Hi"), delta("output_text", " you"), end(last)]
    whole = answer(events, carried=carried)
    assert texts(whole) == [expected]
    moved = carried.generated if carried else 0
    assert (whole["usage"]["input_tokens"], whole["usage"]["output_tokens"]) == (10 - moved, 4 + moved)


TEXTS = st.lists(st.sampled_from(["a", "\n\n", '"', "é", '.done"', 'error":']), max_size=3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(TEXTS, TEXTS, st.integers(0, 2))
def test_the_sdk_follows_any_answer(thoughts, words, calls):
    events = [OPENING, *(delta("reasoning_text", text) for text in thoughts)]
    events += [delta("output_text", text) for text in words]
    for at in range(calls):
        events.append({"type": "response.output_item.added", "item": CALL | {"call_id": f"fc_{at}"}})
        events += [delta("function_call_arguments", text) for text in ("[", f"{at}]")]
    expected = ["".join(each) for each in (thoughts, words) if each] + [f"[{at}]" for at in range(calls)]
    assert texts(answer([*events, end("".join(words))])) == expected
