"""The real `openai` SDK's Responses API, on the real gateway and model."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response

from tests.support.agents import CITY, FILLER, bare_server, own_gateway
from tests.support.answers import RECITAL
from tests.support.served import TOOLS_TEMPLATE, Served
from tests.support.templates import SHOW_PROMPTS, last_prompt, model_with

TOOLS = [
    {"type": "web_search"},
    {"type": "function", "name": "clock", "parameters": None},
    {"type": "function", "name": "weather", "parameters": CITY},
]
CUT_CALL = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city": "Pa'}


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


@pytest.fixture(scope="module")
def served(fetched):
    with own_gateway() as served:
        yield served


def responses(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0).responses


def ask(given, **fields):
    return {"model": "chat", "input": given, "max_output_tokens": 8, "temperature": 0} | fields


def said(role, text):
    return {"role": role, "content": text}


def events(served, request):
    with responses(served).stream(**request) as stream:
        return list(stream)


def test_an_answer_equals_the_bare_servers(served, fetched):
    body = ask("Say yes.", instructions="Be kind.", grammar='root ::= "yes"')
    with bare_server(fetched) as bare:
        theirs = bare.post("/v1/responses", json=body).json()
    ours = served.post("/v1/responses", body).json()
    for each in (ours, theirs):
        del each["id"], each["output"][0]["id"], each["created_at"], each["completed_at"]
        del each["usage"]["input_tokens_details"]
    assert ours["usage"].pop("output_tokens_details") == {"reasoning_tokens": 0}
    added = {"incomplete_details": None, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    assert ours == theirs | added | {"store": True, "previous_response_id": None, "metadata": None}


def test_the_model_sees_its_input(served):
    short, long = (responses(served).create(**ask("a" + " a" * more, max_output_tokens=1)) for more in (0, 9))
    assert long.usage.input_tokens == short.usage.input_tokens + 9


def test_a_format_is_in_force(served):
    request = ask("Tell me about foxes.", max_output_tokens=48, text_format=Verdict)
    assert isinstance(responses(served).parse(**request).output_parsed, Verdict)
    with responses(served).stream(**request) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_a_named_tool_is_called(served):
    choice = {"type": "function", "name": "weather"}
    request = ask(
        "Call the weather tool.", model="caller", max_output_tokens=48, tools=TOOLS, tool_choice=choice
    )
    raw = responses(served).with_raw_response.create(**request)
    assert raw.headers["X-Gateway-Dropped-Tools"] == "web_search"
    assert [tool.name for tool in Response.model_validate_json(raw.content).tools] == ["weather"]
    *earlier, last = events(served, request)
    for response in (raw.parse(), last.response):
        (call,) = response.output
        assert (response.status, call.name) == ("completed", "weather")
        assert json.loads(call.arguments) in ({"city": "Paris"}, {"city": "Rome"})
    assert [event.snapshot for event in earlier if event.type.endswith(".delta")][-1] == call.arguments


def test_a_cut_by_the_limit_or_the_context_is_incomplete(served):
    last = events(served, ask(RECITAL, max_output_tokens=3))[-1]
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    endless = {"max_output_tokens": 10**6, "extra_body": {"ignore_eos": True}}
    response = responses(served).create(**ask(FILLER * 2, model="short", **endless))
    assert (response.status, response.usage.total_tokens) == ("incomplete", 256)


def test_text_held_for_a_stop_string_is_in_the_final_response(served):
    text = responses(served).create(**ask(RECITAL)).output_text
    stop = {"stop": [f" {text.split()[-1]} zzz"]}
    assert events(served, ask(RECITAL, extra_body=stop))[-1].response.output_text == text


def test_an_answer_may_begin_with_part_of_a_character(served):
    request = ask("Hello", extra_body={"grammar": 'root ::= "🦊"'})
    assert events(served, request)[-1].response.output_text == "🦊"


def test_the_count_of_an_agents_history_is_the_backends(served):
    """Only a refusal shows the gateway's count, so the same history is also sent to a larger context."""
    history = [
        said("developer", "Be brief."),
        said("user", [{"type": "input_text", "text": "Weather?"}, {"type": "input_text", "text": "Now."}]),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "A tool."}]},
        said("assistant", "I will look."),
        CUT_CALL,
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Rain."}]},
    ]
    request = ask(history, model="caller", instructions=FILLER, tools=TOOLS, max_output_tokens=1)
    with pytest.raises(openai.BadRequestError) as caught:
        responses(served).create(**request | {"model": "short"})
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    assert caught.value.body["n_prompt_tokens"] == responses(served).create(**request).usage.input_tokens


def test_truncation_drops_whole_turns_and_says_so(served):
    result = {"type": "function_call_output", "call_id": "1", "output": FILLER}
    history = [said("developer", "Be brief."), said("user", FILLER), CUT_CALL, result, said("user", "Hello")]
    raw = responses(served).with_raw_response.create(**ask(history, model="short", max_output_tokens=1))
    assert raw.headers["X-Gateway-Truncated-Turns"] == "1"
    kept = responses(served).create(**ask([history[0], history[-1]], model="short", max_output_tokens=1))
    assert raw.parse().usage.input_tokens == kept.usage.input_tokens


@pytest.mark.parametrize("grammar", [{}, {"grammar": "root ::= [a-zA-Z ,.:]+"}], ids=["free", "constrained"])
def test_a_killed_backend_goes_unnoticed(served, grammar):
    request = ask(RECITAL, max_output_tokens=32, extra_body=grammar)
    undisturbed, seen = responses(served).create(**request), []
    resumes = served.metric("resumes_total")
    with responses(served).stream(**request) as stream:
        for event in stream:
            seen.append(event)
            if event.sequence_number == 8:
                served.signal_busy("chat")
    response, deltas = seen[-1].response, [event for event in seen if event.type.endswith(".delta")]
    assert served.metric("resumes_total") == resumes + 1
    assert response.output_text == deltas[-1].snapshot == undisturbed.output_text
    assert (response.id, {event.item_id for event in deltas}) == (
        seen[0].response.id,
        {response.output[0].id},
    )
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert (response.usage.input_tokens, response.usage.output_tokens) == (undisturbed.usage.input_tokens, 32)
    assert response.status == "incomplete"


def test_an_old_build_serves_it_too(old_puppet_gateway):
    assert responses(old_puppet_gateway).create(**ask("Hello")).output_text.startswith("Hello there")


def test_parts_reach_a_template_that_fails_llama_servers_own_probe(tmp_path, fetched):
    template = tmp_path / "fragile.jinja"
    template.write_text(TOOLS_TEMPLATE.read_text().replace(" if tool %}", " %}"))
    with Served({"models": {"chat": model_with(template)}, "open": ["slots"]}, env=SHOW_PROMPTS) as served:
        responses(served).create(**ask([said("user", [{"type": "input_text", "text": "An alpaca."}])]))
        assert "An alpaca." in last_prompt(served, "chat")
