"""A backend's events, as Ollama's lines."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import Code, GatewayError
from gateway.core.model import Progress
from gateway.core.usage import Usage
from gateway.dialects.ollama import listings
from gateway.dialects.ollama.replies import OllamaReply
from gateway.wire import sse


def chunk(finish=None, **delta):
    return sse.encode({"choices": [{"finish_reason": finish, "index": 0, "delta": delta}], "id": "a"})


def calling(index, arguments, name=None):
    return chunk(tool_calls=[{"index": index, "function": {"name": name, "arguments": arguments}}])


def relayed(reply, *reads):
    sent = []
    for events in reads:
        reply.relay(sent.append, events)
    return [json.loads(line) for line in b"".join(sent).splitlines()]


def ending(reply):
    return [json.loads(line) for line in reply.ending(Usage(7, 0, 2), {}).splitlines()]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.text(min_size=1), min_size=1, max_size=3), max_size=4))
def test_each_token_is_one_line_however_events_are_grouped(groups):
    reads = [b"".join(chunk(content=text) for text in group) for group in groups]
    lines = relayed(
        OllamaReply("m", chat=False), chunk(role="assistant"), *reads, sse.PING, chunk("stop") + sse.DONE
    )
    assert [line["response"] for line in lines] == [text for group in groups for text in group]
    assert not any(line["done"] for line in lines)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text('a"\\}]\n\0é😀'), st.sampled_from(["content", "reasoning_content"]), st.booleans())
def test_a_token_that_is_copied_gives_the_line_of_one_that_is_parsed(text, channel, chat):
    reply, event = OllamaReply('m"\0', chat), chunk(**{channel: text})
    assert relayed(reply, event) == relayed(reply, sse.PING + event)


def test_a_stray_byte_is_replaced_and_a_broken_event_is_an_error():
    (line,) = relayed(OllamaReply("m", chat=True), chunk(content="a?").replace(b"?", b"\xff"))
    assert line["message"] == {"role": "assistant", "content": "a\ufffd"}
    with pytest.raises(GatewayError) as raised:
        relayed(OllamaReply("m", chat=True), b'data: {"choices": }\n\n')
    assert raised.value.code is Code.BACKEND_FAILED


def test_calls_wait_for_the_end_and_come_before_the_last_line():
    reply = OllamaReply("m", chat=True)
    assert not relayed(
        reply, calling(0, '{"a":', "f"), calling(0, "\n1}"), calling(1, "", "g"), chunk("tool_calls")
    )
    calls, last = ending(reply)
    assert [call["function"] for call in calls["message"]["tool_calls"]] == [
        {"index": 0, "name": "f", "arguments": {"a": 1}},
        {"index": 1, "name": "g", "arguments": {}},
    ]
    assert (calls["done"], last["done"], last["done_reason"]) == (False, True, "stop")


def test_a_call_that_was_cut_is_never_sent():
    reply = OllamaReply("m", chat=True)
    relayed(reply, calling(0, "{}", "f"), calling(1, "", "g"), chunk("length"))
    calls, last = ending(reply)
    assert [call["function"]["name"] for call in calls["message"]["tool_calls"]] == ["f"]
    assert last["done_reason"] == "length"


@pytest.mark.parametrize("arguments", ["[1]", '{"a":'])
def test_arguments_that_are_no_object_are_an_error(arguments):
    reply = OllamaReply("m", chat=True)
    relayed(reply, calling(0, arguments, "f"), chunk("tool_calls"))
    with pytest.raises(GatewayError, match="not a JSON object"):
        ending(reply)


@pytest.mark.parametrize(
    ("stop", "grammar", "reason"),
    [("eos", True, "stop"), ("limit", False, "length"), ("word", False, "stop"), ("word", True, "length")],
)
def test_an_infill_ends_with_its_reason_and_its_times(stop, grammar, reason):
    reply = OllamaReply("m", chat=False, grammar=grammar)
    relayed(reply, sse.encode({"stop_type": stop, "timings": {"prompt_ms": 1.5, "predicted_ms": 20}}))
    (last,) = ending(reply)
    assert (last["done_reason"], last["prompt_eval_count"], last["eval_count"]) == (reason, 7, 2)
    assert (last["prompt_eval_duration"], last["eval_duration"]) == (1_500_000, 20_000_000)


def test_the_steps_of_one_download_share_a_bar():
    first, second, other = (
        listings.step(Progress(*each)) for each in (("a", 1, 9), ("a", 5, 9), ("b", 0, 9))
    )
    assert first["digest"] == second["digest"] != other["digest"]
    assert (second["completed"], second["total"]) == (5, 9)
