"""A long tool call flows as it is written, and a short one is held. The backend is scripted."""

import asyncio
import json
import random

import pytest

from gateway.answer import holding
from gateway.dialects.answer import Channel, Piece
from gateway.dialects.chat import whole_calls
from gateway.wire import sse
from tests.support.apis import tool
from tests.support.scripted import CUT, Scripted, chunk, text, whole

BODY = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool("write", text={"type": "string"})]}
BODY |= {"stream": True, "model": "chat"}
FUNCTION = BODY["tools"][0]["function"]
OTHER_APIS = {
    "/v1/messages": {"max_tokens": 99, "tools": [{"name": "write", "input_schema": FUNCTION["parameters"]}]},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function"} | FUNCTION]},
}
LOOP = whole(*["Wait", ", no. "] * 3000)


def writing(*pieces, id="first"):
    opening = {"index": 0, "id": f"call of {id}", "function": {"name": "write", "arguments": '{"text":"'}}
    more = [{"index": 0, "function": {"arguments": each}} for each in pieces]
    return text(id=id) + [chunk({"tool_calls": [each]}, id=id) for each in (opening, *more)]


def written(*pieces, id="first"):
    return writing(*pieces, '"}', id=id) + whole(id=id, finish="tool_calls")[1:]


def read(raw):
    events = sse.decode_all(raw.removesuffix(sse.DONE))
    chunks = [each for event in events for each in event.get("choices", ())]
    calls = whole_calls(call for each in chunks for call in each["delta"].get("tool_calls", ()))
    ends = [each["finish_reason"] for each in chunks if each["finish_reason"]]
    return calls, ends + [event["error"]["code"] for event in events if "error" in event]


@pytest.mark.parametrize(("pieces", "seconds"), [(["x" * 600] * 2, 999), (["x"], 0)])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_a_long_or_slow_call_is_seen_before_it_is_whole(fronted, monkeypatch, path, pieces, seconds):
    monkeypatch.setattr(holding, "SLOW_CALL", seconds)
    steps, seen = written(*pieces), asyncio.Event()
    async with fronted(Scripted([*steps[:-3], seen, *steps[-3:]])) as client, asyncio.timeout(60):
        response = await client.post(path, json=BODY | OTHER_APIS.get(path, {}))
        await response.content.readuntil(pieces[-1].encode() + b'"')
        seen.set()
        assert b'error":{' not in await response.read()


@pytest.mark.parametrize(
    ("first", "second", "length", "end"),
    [
        (["a"], ["b" * 5], 5, "tool_calls"),  # it was held, so any call may take its place
        (["a" * 600] * 2, ["a" * 600] * 3, 1800, "tool_calls"),
        (["a" * 600] * 2, ["b" * 600] * 3, None, "backend_failed"),
    ],
)
async def test_after_a_crash_a_call_is_whole_or_the_stream_fails(fronted, first, second, length, end):
    async with fronted(Scripted([*writing(*first), CUT], written(*second, id="second"))) as client:
        (call,), ends = read(await (await client.post("/v1/chat/completions", json=BODY)).read())
    assert ends == [end]
    if length:
        assert len(json.loads(call["function"]["arguments"])["text"]) == length
    else:
        assert call["function"]["arguments"] == '{"text":"' + "a" * 1200


@pytest.mark.parametrize("path", OTHER_APIS)
async def test_half_a_call_is_never_closed(fronted, path):
    async with fronted(Scripted([*writing("a" * 1200), CUT], written("b" * 1200))) as client:
        events = sse.decode_all(await (await client.post(path, json=BODY | OTHER_APIS[path])).read())
    assert "aaaa" in json.dumps(events) and events[-1]["error"]["code"] == "backend_failed"
    assert not [each for each in events if each["type"].endswith((".done", "_stop"))]


async def test_a_flowing_call_that_breaks_its_schema_ends_in_an_error(fronted):
    strict = tool("write", text={"type": "string", "not": {"pattern": "a"}})
    strict["function"]["strict"] = True
    async with fronted(Scripted(written("a" * 2000))) as client:
        response = await client.post("/v1/chat/completions", json=BODY | {"tools": [strict]})
        assert read(await response.read())[1] == ["output_violates_schema"]


@pytest.mark.parametrize(
    ("script", "fields", "end"),
    [
        (LOOP, {}, "length"),
        (written(*["Wait", ", no. "] * 3000), {"tools": BODY["tools"]}, "length"),
        (LOOP, {"ignore_eos": True}, "stop"),
        (LOOP, {"messages": [{"role": "user", "content": "Copy: " + "Wait,no." * 3000}]}, "stop"),
    ],
)
async def test_a_loop_is_cut_unless_it_was_asked_for(fronted, script, fields, end):
    async with fronted(Scripted(script)) as client:
        response = await client.post("/v1/chat/completions", json=BODY | {"tools": None} | fields)
        assert read(await response.read())[1] == [end]


def calling(texts, finish):
    deltas = (
        {"index": at} | more
        for at, each in enumerate(texts)
        for more in (
            {"id": str(at), "function": {"name": "write", "arguments": '{"text":"'}},
            {"function": {"arguments": each}},
            {"function": {"arguments": '"}'}},
        )
    )
    return text() + [chunk({"tool_calls": [each]}) for each in deltas] + whole(finish=finish)[1:]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [1, 1200], ids=["held", "flowing"])
@pytest.mark.parametrize(
    ("written", "finish", "whole_ones", "end"),
    [
        ("c" + "ab" * 600, "tool_calls", "cab", "length"),
        ("ab" * 5, "length", "ab", "length"),
        ("aabc", "length", "aabc", "length"),
        ("aaa", "tool_calls", "aaa", "tool_calls"),  # three throws of a die
    ],
    ids=["loop", "limit", "goes on", "ends"],
)
async def test_an_agent_is_not_handed_the_copies_of_a_loop(
    fronted, stream, size, written, finish, whole_ones, end
):
    async with fronted(Scripted(calling([each * size for each in written], finish))) as client:
        response = await client.post("/v1/chat/completions", json=BODY | {"stream": stream})
        if stream:
            calls, (said,) = read(await response.read())
        else:
            (choice,) = (await response.json())["choices"]
            calls, said = choice["message"]["tool_calls"], choice["finish_reason"]
    cut_one = [""] if whole_ones != written else []
    expected = [f'{{"text":"{each * size}"}}' for each in whole_ones] + cut_one
    assert ([each["function"]["arguments"] for each in calls], said) == (expected, end)


def test_repeats_are_counted_however_the_calls_arrive():
    chance = random.Random(1)
    for _ in range(300):
        repeats, earlier, copies = holding.Repeats(), [], 0
        for _ in range(12):
            name, arguments = (
                chance.choice(["a", "ab"]),
                json.dumps({"b": chance.choice(["", "x", "y" * 99])}),
            )
            at, is_copy = chance.randrange(len(arguments)), (name, arguments) in earlier
            repeats.see(Piece(Channel.CALL, name))
            for each in (arguments[:at], arguments[at:]):
                repeats.see(Piece(Channel.ARGUMENTS, each))
            assert repeats.copies == copies and (repeats.is_repeating == is_copy or (copies and not is_copy))
            copies = copies + 1 if is_copy else 0
            earlier.append((name, arguments))


async def test_a_crash_lets_no_copy_through(fronted):
    looping = calling(["a" * 1200] * 4, "length")
    async with fronted(Scripted([*looping[:6], CUT], looping)) as client:
        calls, ends = read(await (await client.post("/v1/chat/completions", json=BODY)).read())
    assert ([len(each["function"]["arguments"]) for each in calls], ends) == ([1211, 0], ["length"])
