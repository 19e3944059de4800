"""llama-server renders a history in quadratic time, so it is given little more than can fit."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from tests.chaos.cases import CHAT
from tests.chaos.neighbour import KEYS, bearer, letters
from tests.support.answers import chat
from tests.support.scripted import Scripted, eventually, whole


def rendering(n_ctx):
    """A backend to which a word is a token. It notes the length of each history that it renders."""
    backend = Scripted(whole("fine"), n_ctx=n_ctx)
    backend.rendered = []

    @web.middleware
    async def note(request, handler):
        if request.path == "/apply-template":
            backend.rendered.append(len((await request.json())["messages"]))
        return await handler(request)

    backend.app.middlewares.append(note)
    return backend


def history(lengths):
    return [each | {"content": "word " * n} for each, n in zip(letters(len(lengths)), lengths, strict=True)]


@pytest.mark.parametrize(
    ("path", "n_ctx", "code"),
    [
        *((path, 8192, "context_length_exceeded") for path in (CHAT, "/v1/messages")),
        *(
            (path, 2**21, "request_too_large")
            for path in (CHAT, "/v1/messages/count_tokens", "/apply-template")
        ),
    ],
)
async def test_too_many_messages_are_refused_before_any_is_rendered(fronted, path, n_ctx, code):
    async with fronted(backend := rendering(n_ctx)) as client:
        error = (await (await client.post(path, json=chat(messages=letters(26_001), max_tokens=1))).json())[
            "error"
        ]
    assert error.get("reason", error["code"]) == code
    assert max(backend.rendered, default=0) < 20 and not backend.bodies


def calling(calls, arguments=0):
    function = {"name": "f", "arguments": json.dumps(dict.fromkeys(map(str, range(arguments)), 1))}
    made = [{"id": str(at), "type": "function", "function": function} for at in range(calls)]
    return {"messages": [*letters(1), {"role": "assistant", "content": "", "tool_calls": made}, *letters(1)]}


def offering(properties):
    schema = {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(properties)}}
    return {
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}} for name in "abcd"]
    }


@pytest.mark.parametrize(
    ("path", "fields", "code"),
    [
        (CHAT, calling(20_000), "context_length_exceeded"),
        *(
            (path, fields, "request_too_large")
            for path in (CHAT, "/apply-template")
            for fields in (calling(5000), calling(201, 100), offering(2500))
        ),
    ],
)
async def test_too_many_calls_arguments_or_properties_are_not_rendered_either(fronted, path, fields, code):
    async with fronted(backend := rendering(32768), {"validate": False}) as client:
        await client.post(CHAT, json=chat())
        backend.rendered.clear()
        error = (await (await client.post(path, json=chat(**fields))).json())["error"]
    assert (error.get("reason", error["code"]), backend.rendered) == (code, [])


async def test_truncation_drops_a_turn_with_too_many_calls(fronted):
    async with fronted(backend := rendering(32768), {"overflow": "truncate"}) as client:
        assert (await client.post(CHAT, json=chat(**calling(5000)))).status == 200
    assert backend.bodies[0]["messages"] == letters(1)


@pytest.mark.parametrize("fields", [calling(5000), calling(201, 100), offering(2500)])
async def test_those_limits_hold_where_the_context_would_take_anything(fronted, fields):
    async with fronted(backend := rendering(2**24), {"validate": False}) as client:
        assert (await client.post(CHAT, json=chat(**fields))).status == 413
    assert not backend.bodies


async def test_a_history_far_too_long_is_refused_on_its_newest_turns(fronted):
    async with fronted(backend := rendering(8192)) as client:
        error = (await (await client.post(CHAT, json=chat(messages=history([50] * 4001)))).json())["error"]
    assert error["code"] == "context_length_exceeded" and 190_000 < error["n_prompt_tokens"] < 210_000
    assert max(backend.rendered) < 400


@pytest.mark.parametrize("seed", range(8))
async def test_truncation_keeps_all_that_fits_and_renders_little_more(fronted, seed):
    rng = random.Random(seed)
    lengths = [
        rng.choice([3, 5, 8, 8, 100 if seed % 2 else 9]) for _ in range(rng.choice([401, 4001, 26_001]))
    ]
    messages = [{"role": "system", "content": "rules"}, *history(lengths)]
    async with fronted(backend := rendering(2048), {"overflow": "truncate"}) as client:
        response = await client.post(CHAT, json=chat(messages=messages, max_tokens=100))
    kept = max(n for n in range(1, 1000, 2) if 1 + sum(lengths[-n:]) + 100 <= 2047)
    assert backend.bodies[0]["messages"] == [messages[0], *messages[-kept:]]
    assert int(response.headers["X-Gateway-Truncated-Turns"]) == (len(lengths) - kept) // 2
    assert max(backend.rendered) < 2 * kept and sum(backend.rendered) < 12 * kept


async def test_truncation_also_cuts_down_to_the_limit_on_messages(fronted):
    async with fronted(backend := rendering(2**21), {"overflow": "truncate"}) as client:
        assert (await client.post(CHAT, json=chat(messages=letters(26_001)))).status == 200
    assert len(backend.bodies[0]["messages"]) == 9999


@pytest.mark.parametrize(
    ("path", "length", "fields"),
    [(CHAT, 501, {}), ("/apply-template", 501, {}), (CHAT, 3, calling(200)), (CHAT, 5, offering(100))],
    ids=["chat", "template", "calls", "tools"],
)
async def test_abandoned_histories_are_not_all_rendered_at_once(fronted, monkeypatch, path, length, fields):
    def send(key, length, **fields):
        body = chat(messages=letters(length)) | fields
        return asyncio.create_task(client.post(path, json=body, headers=bearer(key)))

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    async with fronted(backend := rendering(8192), api_keys=KEYS) as client:
        await send("good", 1)
        backend.rendered.clear()
        gate = backend.gates["/apply-template"] = asyncio.Event()
        for _ in range(5):
            abandoned = send("hostile", length, **fields)
            await eventually(lambda: length in backend.rendered)
            await asyncio.sleep(0.05)
            abandoned.cancel()
        other = send("good", 503)
        await eventually(lambda: 503 in backend.rendered)
        assert backend.rendered.count(length) == 1
        gate.set()
        assert (await other).status == (await send("hostile", 501)).status == 200
