"""The real `anthropic` SDK, on the real gateway and model."""

import anthropic
import pytest

from tests.support.agents import CITY, FILLER, bare_server, own_gateway
from tests.support.answers import RECITAL

TOOLS = [
    {"type": "web_search_20250305", "name": "web_search"},
    {"name": "clock", "input_schema": {"type": "object"}},
    {"name": "weather", "input_schema": CITY, "strict": True},
]
WEATHER = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}}


@pytest.fixture(scope="module")
def served(fetched):
    with own_gateway() as served:
        yield served


def messages(served):
    return anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0).messages


def ask(*texts, **fields):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"model": "chat", "messages": turns, "max_tokens": 8, "extra_body": {"temperature": 0}} | fields


def streamed(served, request):
    with messages(served).stream(**request) as stream:
        return stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_an_answer_equals_the_bare_servers(served, fetched):
    body = {"model": "chat", "max_tokens": 6, "temperature": 0, "system": "Be kind."}
    body["messages"] = [{"role": "user", "content": [{"type": "text", "text": RECITAL}]}]
    with bare_server(fetched) as bare:
        theirs = bare.post("/v1/messages", json=body).json()
    ours = served.post("/v1/messages", body).json()
    for each in (ours, theirs):
        each["usage"]["input_tokens"] += each["usage"].pop("cache_read_input_tokens")
    assert ours | {"id": ""} == theirs | {"id": ""}


def test_a_named_tool_is_called_and_counted_as_it_is_billed(served):
    request = ask("Call the weather tool.", model="caller", max_tokens=48, **WEATHER)
    raw = messages(served).with_raw_response.create(**request)
    assert raw.headers["X-Gateway-Dropped-Tools"] == "web_search"
    for message in (raw.parse(), streamed(served, request)):
        assert [block.type for block in message.content] == ["tool_use"]
        (call,) = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "weather")
        assert call.input in ({"city": "Paris"}, {"city": "Rome"})
    counted = messages(served).count_tokens(model="caller", messages=request["messages"], **WEATHER)
    assert counted.input_tokens == prompt_tokens(message)


def test_a_cut_call_says_so_and_can_come_back_in_the_history(served):
    request = ask("Weather in Paris?", max_tokens=16, **WEATHER)
    message = streamed(served, request)
    assert message.stop_reason == "max_tokens"
    call = {"type": "tool_use", "id": message.content[0].id, "name": "weather", "input": '{"city": "Pa'}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "cut off", "is_error": True}
    assert messages(served).create(**ask("Weather?", [call], [result], max_tokens=1)).usage.output_tokens == 1


def test_a_stop_sequence_is_reported_and_a_partial_one_is_not_lost(served):
    text = messages(served).create(**ask(RECITAL)).content[0].text
    word = " " + text.split()[-1]
    hit = streamed(served, ask(RECITAL, max_tokens=16, stop_sequences=[word]))
    assert (hit.stop_reason, hit.stop_sequence) == ("stop_sequence", word)
    for held in (word, text):
        nearly = streamed(served, ask(RECITAL, stop_sequences=[held + " zzz"]))
        assert ([block.text for block in nearly.content], nearly.stop_reason) == ([text], "max_tokens")


def test_an_answer_may_begin_with_part_of_a_character(served):
    message = streamed(served, ask("Repeat: 🦊🦊🦊🦊🦊🦊", "🦊🦊🦊", max_tokens=3))
    assert message.content[0].text == "🦊"


def test_a_count_may_exceed_the_context_but_a_prompt_may_not(served):
    request = ask(FILLER * 10)
    tokens = messages(served).count_tokens(model="chat", messages=request["messages"]).input_tokens
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > 1023 maximum"
    ):
        streamed(served, request)


def test_truncation_drops_whole_turns_and_says_so(served):
    call = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": FILLER}
    request = ask(
        FILLER, [call], [result], "Noon.", "Say hello.", model="short", system="Be kind.", max_tokens=1
    )
    raw = messages(served).with_raw_response.create(**request)
    assert raw.headers["X-Gateway-Truncated-Turns"] == "1"
    kept = messages(served).count_tokens(model="short", system="Be kind.", messages=request["messages"][-1:])
    assert prompt_tokens(raw.parse()) == kept.input_tokens


def test_a_killed_backend_goes_unnoticed(served):
    request = ask(RECITAL, max_tokens=40)
    undisturbed, starts = messages(served).create(**request), 0
    with messages(served).stream(**request) as stream:
        for at, event in enumerate(stream):
            starts += event.type in ("message_start", "content_block_start")
            if at == 8:
                served.signal_busy("chat")
        message = stream.get_final_message()
    assert served.metric("resumes_total", model="chat") == 1
    assert ([block.text for block in message.content], starts) == ([undisturbed.content[0].text], 2)
    assert (prompt_tokens(message), message.usage.output_tokens) == (prompt_tokens(undisturbed), 40)


def test_an_old_build_serves_it_too(old_puppet_gateway):
    request = ask("Hello")
    counted = messages(old_puppet_gateway).count_tokens(model="chat", messages=request["messages"])
    message = streamed(old_puppet_gateway, request)
    assert message.content[0].text.startswith("Hello there")
    assert prompt_tokens(message) == counted.input_tokens
