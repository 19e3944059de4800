"""Bad input, keys, limits and the guards of a keyless gateway."""

import asyncio
import gzip
import json
import random

import pytest

from tests.support.answers import TOOLS, chat
from tests.support.scripted import Scripted, text, whole

PATH = "/v1/chat/completions"
KEYS = [
    {"name": "boss", "key": "boss-key", "admin": True},
    {"name": "narrow", "key": "narrow-key", "models": ["ALIAS"]},
    {"name": "slow", "key": "slow-key", "limits": {"rate": "2/h"}},
    {"name": "single", "key": "single-key", "limits": {"concurrent": 1}},
]
OTHER = {"other": {"urls": ["http://127.0.0.1:9"]}}  # never asked for


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def with_media(part):
    return json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode()


@pytest.mark.parametrize(
    ("raw", "status"),
    [
        (b"", 400),
        (b'{"messages": ', 400),
        (b"[]", 400),
        (b"\xff\xfe", 400),
        (b'{"a": %b}' % (b"[" * 100_000 + b"]" * 100_000), 400),
        (b'{"a": %b}' % (b"[" * 300 + b"]" * 300), 400),
        (rb'{"messages": [{"role": "user", "content": "\ud800"}]}', 400),
        (b'{"messages": "hi"}', 400),
        (b'{"messages": [{"role": "user", "content": 5}]}', 400),
        (b'{"model": 5}', 400),
        (b'{"model": "nope"}', 404),
        (b'{"a": "%b"}' % (b"x" * 2**22), 413),
        (b'{"a": [%b0]}' % (b"[]," * 160_000), 413),
        (b'{"a": [%b0]}' % (b"0," * 1_100_000), 413),
        (json.dumps(chat(**{f"k{at}": 1 for at in range(17_000)})).encode(), 413),
        (json.dumps(chat(a=[{f"k{at}": 1 for at in range(9_000)}] * 4)).encode(), 413),
        (json.dumps(chat(a={f"{at:0400}": 1 for at in range(9_000)})).encode(), 413),
        (with_media({"type": "image_url", "image_url": {"url": "file:///etc/hostname"}}), 400),
        (with_media({"type": "input_audio", "input_audio": {"data": "http://127.0.0.1/a.wav"}}), 400),
        (json.dumps(chat(lora=[{"id": 0, "scale": 1}])).encode(), 403),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_a_bad_body_is_refused_and_the_next_is_served(fronted, raw, status):
    backend = Scripted(whole("fine"))
    async with fronted(backend, limits={"body": "4MiB"}) as client:
        response = await client.post(PATH, data=raw)
        assert response.status == status
        assert (await response.json())["error"].keys() >= {"message", "type", "code", "param"}
        assert (await client.post(PATH, data=b"\xef\xbb\xbf" + json.dumps(chat()).encode())).status == 200
    assert len(backend.bodies) == 1


@pytest.mark.parametrize(
    "prompt", ["[{" * 200_000, "," * 1_100_000, '\\"[' * 130_000], ids=["[{", ",", "escapes"]
)
async def test_brackets_and_commas_in_a_prompt_are_text(fronted, prompt):
    backend = Scripted(whole("fine"), n_ctx=2**21)
    async with fronted(backend) as client:
        assert (await client.post(PATH, json=chat(prompt))).status == 200
    assert backend.bodies[0]["messages"][0]["content"] == prompt


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("[" + "[]," * 50_000 + "0]", 413), (f'"{"[" * 50_000}"', 200)],
    ids=["values", "text"],
)
async def test_the_arguments_of_a_history_have_limits_of_their_own(fronted, arguments, status):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    history = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "user", "content": "a"}]
    async with fronted(Scripted(whole("fine"), n_ctx=2**21)) as client:
        assert (await client.post(PATH, json=chat(messages=history * 3))).status == status


@pytest.mark.parametrize("path", [PATH, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
async def test_extra_params_cannot_carry_a_field_past_the_checks(fronted, path):
    backend = Scripted((200, {}))
    async with fronted(backend) as client:
        response = await client.post(
            path, json=chat(input="a", extra_params={"grammar": 'root ::= "a" [z-a]'})
        )
        assert (response.status, (await response.json())["error"]["param"]) == (400, "extra_params")
    assert not backend.bodies


async def test_a_compressed_body_is_limited_by_its_real_size(fronted):
    async with fronted(Scripted(whole()), limits={"body": "1MiB"}) as client:
        response = await client.post(
            PATH, data=gzip.compress(b" " * 2**25), headers={"Content-Encoding": "gzip"}
        )
        assert response.status == 413


async def test_no_value_of_any_field_is_an_internal_error(fronted):
    rng = random.Random(1)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
    ]
    full = chat(messages=messages, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "f"}})
    full |= {
        "prompt": ["a", [1, 2]],
        "input": ["a"],
        "query": "q",
        "documents": ["d"],
        "tokens": [1],
        "top_n": 1,
    }
    full |= {
        "stop": ["x"],
        "n": 1,
        "seed": 1,
        "max_tokens": 1,
        "logit_bias": [[1, 1]],
        "content": "a",
        "stream": False,
    }
    full |= {
        "response_format": {"type": "text"},
        "stream_options": {},
        "samples": ["a"],
        "input_extra": [{"text": ""}],
    }
    odd = [None, True, -1, 1.5, 1e300, "", "x", [], [None], [[]], {}, {"type": []}, [{"type": "text"}]]
    paths = [
        PATH,
        "/v1/completions",
        "/completion",
        "/infill",
        "/v1/embeddings",
        "/v1/rerank",
        "/grammar",
        "/detokenize",
    ]

    def spoil(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.3:
            return rng.choice(odd)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = spoil(value[key])
        return copy

    async with fronted(Scripted((400, {"error": {"code": 400, "message": "no"}}))) as client:
        for _ in range(1200):
            path, body = rng.choice(paths), spoil(full)
            assert (await client.post(path, json=body)).status < 500, (path, body)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8080"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example:8080", "Origin": "http://rebound.example:8080"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "llm.example"}, 200),
        ({"Origin": "https://app.example"}, 200),
        (bearer("whatever an SDK insists on"), 200),
    ],
)
async def test_a_foreign_page_cannot_drive_a_keyless_gateway(fronted, headers, status):
    config = {"allowed_hosts": ["LLM.example"], "cors_origins": ["https://app.example"]}
    async with fronted(Scripted(whole("a")), **config) as client:
        response = await client.post(PATH, json=chat(), headers=headers)
        preflight = await client.options(PATH, headers=headers)
    assert response.status == status
    for each in (response, preflight):
        assert ("Access-Control-Allow-Origin" in each.headers) == ("app.example" in str(headers))


async def test_only_listed_routes_reach_a_backend(fronted):
    backend = Scripted((200, {}))
    async with fronted(backend) as client:
        closed = [await client.post(path) for path in ("/props", "/slots/0?action=save", "/lora-adapters")]
        unknown = [await client.post(path) for path in ("/models/load", "/v1/../slots/x", "/metrics")]
        assert [each.status for each in (*closed, *unknown)] == [403, 403, 403, 404, 404, 405]
        assert not backend.paths
    async with fronted(backend := Scripted((200, {})), open=["lora"]) as client:
        assert (await client.post("/lora-adapters", json=[{"id": 0}])).status == 200
    assert backend.bodies == [[{"id": 0}]]


async def test_a_wrong_route_is_refused_in_its_apis_shape(fronted):
    async with fronted(Scripted(whole("a"))) as client:
        assert (await (await client.post("/v1/messages/batches")).json())["type"] == "error"
        assert isinstance((await (await client.post("/api/nothing")).json())["error"], str)
        alias = await client.get("/chat/completions")
        assert (alias.status, alias.headers["Allow"]) == (405, "POST")


async def test_a_stream_without_chunks_ends_by_closing(fronted):
    body = json.dumps(chat(stream=True)).encode()
    async with fronted(Scripted(whole("a"))) as client:
        reader, writer = await asyncio.open_connection(client.host, client.port)
        head = b"POST /v1/chat/completions HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: %d\r\n\r\n"
        writer.write(head % len(body) + body)
        assert (await asyncio.wait_for(reader.read(), 30)).endswith(b"data: [DONE]\n\n")
        writer.close()


@pytest.mark.parametrize(("messages", "images"), [(1, 5000), (50, 100)])
async def test_too_many_images_are_refused_before_they_are_translated(fronted, messages, images):
    history = [{"role": "user", "images": ["aGk="] * images}] * messages
    async with fronted(Scripted(whole("a"))) as client:
        assert (await client.post("/api/chat", json={"model": "chat", "messages": history})).status == 413


async def test_keys_limit_models_and_administration(fronted):
    async with fronted(Scripted(whole("a")), {"aliases": ["alias"]}, api_keys=KEYS, models=OTHER) as client:

        async def status(path, key=None, body=None):
            headers = {"x-api-key": key} if key else {}
            return (await client.request("POST" if body else "GET", path, json=body, headers=headers)).status

        assert [await status(path) for path in ("/health", "/ready", "/metrics", "/status")] == [
            200,
            200,
            401,
            401,
        ]
        assert [await status(PATH, key, chat()) for key in (None, "boss-ke", "narrow-key")] == [401, 401, 200]
        assert await status(PATH, "narrow-key", chat(model="other")) == 403
        assert [
            await status("/admin/unload", key, {"model": "chat"}) for key in ("narrow-key", "boss-key")
        ] == [403, 200]
        for path in ("/v1/models", "/status"):
            assert '"other"' not in await (await client.get(path, headers=bearer("narrow-key"))).text()
        metrics = await (await client.get("/metrics", headers=bearer("boss-key"))).text()
    assert 'llama_gateway_generated_tokens_total{key="narrow",model="chat"} 1.0' in metrics
    assert "narrow-key" not in metrics


async def test_keys_limit_rate_and_concurrency(fronted):
    go = asyncio.Event()
    async with fronted(Scripted([*text("a"), go, *whole()], whole("a")), api_keys=KEYS) as client:
        running = await client.post(PATH, json=chat(stream=True), headers=bearer("single-key"))
        assert (await client.post(PATH, json=chat(), headers=bearer("single-key"))).status == 429
        go.set()
        await running.read()
        assert (await client.post(PATH, json=chat(), headers=bearer("single-key"))).status == 200
        responses = [await client.post(PATH, json=chat(), headers=bearer("slow-key")) for _ in range(2)]
        client.gateway.reload()
        responses.append(await client.post(PATH, json=chat(), headers=bearer("slow-key")))
    assert [response.status for response in responses] == [200, 200, 429]
    assert 1700 < int(responses[-1].headers["Retry-After"]) <= 1800


async def test_anonymous_callers_get_only_what_is_listed(fronted):
    config = {"api_keys": KEYS, "anonymous": {"models": ["chat"]}, "models": OTHER}
    async with fronted(Scripted(whole("a")), **config) as client:
        assert (await client.post(PATH, json=chat())).status == 200
        assert (await client.post(PATH, json=chat(model="other"))).status == 403
        assert (await client.post(PATH, json=chat(), headers=bearer("wrong"))).status == 401
        assert (
            await client.post(PATH, json=chat(), headers={"Origin": "https://evil.example"})
        ).status == 403
        assert (await client.get("/metrics")).status == 401
        assert (await client.post("/admin/reload")).status == 403
