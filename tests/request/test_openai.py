"""`api: openai` over a scripted provider: strict about fields, with a path in its URL and a key."""

import asyncio
import contextlib
import json
import random
import ssl
import subprocess
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from pydantic import ValidationError

from gateway.app import Gateway
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.request.openai.errors import pause_asked
from tests.support.apis import _REQUESTS, APIS, PATHS, Said, _take, call, tool
from tests.support.scripted import CUT, DONE, HANG, Scripted, chunk, eventually, text, whole

KEY = "sk-provider-0123456789-secret"
ASK = {"model": "chat", "messages": [{"role": "user", "content": "Hello there"}]}
CHAT = PATHS["chat"]
KNOWN = {"model", "messages", "stream", "stream_options", "max_tokens", "tools", "tool_choice", "seed"}
KNOWN |= {"response_format", "reasoning_effort", "temperature", "n", "stop", "input", "encoding_format"}
SCHEMA = {
    "type": "object",
    "properties": {"zip": {"type": "string", "pattern": r"^\d{5}$"}},
    "required": ["zip"],
}


class Provider(Scripted):
    """A script may also be (status, body, headers)."""

    listed = None

    async def _serve(self, request):
        if request.path == "/api/v4/models":
            return web.json_response({"data": [{"id": "Big/Model"} | (self.listed or {})]})
        if request.path not in ("/api/v4/chat/completions", "/api/v4/embeddings", "/api/v4/rerank"):
            self.paths.append(request.path)
            return web.Response(status=404, text="<html>")
        if extra := (await request.json()).keys() - KNOWN - self.props.keys():
            return web.json_response({"error": {"message": f"Unrecognized: {extra}"}}, status=400)
        script = self.scripts[0]
        response = await super()._serve(request)
        if isinstance(script, tuple):
            response.headers.update(*script[2:])
        return response


@pytest.fixture
def over(fronted, aiohttp_server):
    @contextlib.asynccontextmanager
    async def over(*providers, model=None, tls=None, **config):
        urls = [str((await aiohttp_server(each.app, ssl=tls)).make_url("/api/v4")) for each in providers]
        remote = {"api": "openai", "urls": urls, "remote_model": "Big/Model", "api_key": KEY} | (model or {})
        models = {"chat": remote, "spare": {"urls": [await spare()]}}
        async with fronted(Scripted(), models=models, **config) as client:
            yield client

    async def spare():
        return str((await aiohttp_server(Scripted(whole("spare")).app)).make_url(""))

    return over


async def ask(client, api="chat", headers=None, **fields):
    response = await client.post(
        PATHS[api], json=_REQUESTS[api](ASK | {"stream": False} | fields), headers=headers
    )
    said = Said(response.headers, response.status)
    for line in (await response.text()).split("\n"):
        _take(api, said, line)
    return said


def refusal(message, status=400, **headers):
    return status, {"error": {"message": message}}, headers


def called(**delta):
    return chunk({"tool_calls": [delta]})


@pytest.mark.parametrize("stream", [False, True])
async def test_each_api_reaches_a_strict_provider_with_its_key_alone(over, stream):
    provider = Provider([chunk({"reasoning": "Hm.", "reasoning_details": [{}]}), *whole("Hi", " you")])
    history = [{"role": "developer", "content": "Be kind."}, *ASK["messages"]]
    async with over(provider, api_keys=[{"name": "ann", "key": "client-secret"}]) as client:
        for api in APIS:
            keyed = {"Authorization": "Bearer client-secret"}
            said = await ask(
                client, api, keyed, messages=history, stream=stream, max_tokens=50, reasoning_effort="low"
            )
            assert (said.text, said.reasoning, said.cut, said.generated) == ("Hi you", "Hm.", False, 2), said
            assert said.model == "chat"
        (used,) = (await (await client.get("/usage", headers=keyed)).json())["usage"]
    assert (used["prompt_tokens"], used["generated_tokens"]) == (40, 8)
    expected = {"model": "Big/Model", "max_tokens": 50, "reasoning_effort": "low", "stream": True}
    expected |= {
        "stream_options": {"include_usage": True},
        "messages": [history[0] | {"role": "system"}, history[1]],
    }
    assert provider.bodies == [expected] * 4
    assert {each["Authorization"] for each in provider.headers} == {f"Bearer {KEY}"}
    assert "client-secret" not in str(provider.headers)
    assert set(provider.paths) == {"/api/v4/chat/completions"}


async def test_https_needs_a_certificate_that_is_trusted(over, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
    async with over(Provider(whole("Hi")), tls=tls) as client:
        assert "certificate" in (await ask(client)).error["message"]
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    async with over(Provider(whole("Hi")), tls=tls) as client:
        assert (await ask(client)).text == "Hi"


async def test_what_needs_llama_cpp_is_refused_by_name(over):
    provider = Provider(whole("Hi"))
    prefilled = [*ASK["messages"], {"role": "assistant", "content": "Well"}]
    async with over(provider) as client:
        for key, value in {
            "grammar": 'root ::= "a"',
            "mirostat": 2,
            "n_probs": 3,
            "messages": prefilled,
        }.items():
            said = await ask(client, **{key: value})
            assert (said.status, said.error["param"]) == (400, key)
            assert "`api: openai`" in said.error["message"]
        body = ASK | {"prompt": "a", "content": "a", "tokens": [1], "input_prefix": "", "input_suffix": ""}
        body |= {"grammar": 'root ::= "a"'}
        for path in (
            "/tokenize",
            "/apply-template",
            "/completion",
            "/infill",
            "/grammar",
            "/v1/messages/count_tokens",
        ):
            response = await client.post(path, json=body)
            assert (response.status, "`api: openai`" in await response.text()) == (501, True), path
        assert not provider.paths
        said = await ask(client, mirostat=0, repeat_penalty=1.0, cache_prompt=True, models=["dearer"])
        assert (said.text, said.headers["X-Gateway-Ignored"]) == ("Hi", "models")


async def test_a_schema_is_sent_as_written_and_verified(over):
    provider = Provider(whole('{"zip": "1"}'), whole('{"zip": "12345"}'), whole("{}"))
    async with over(provider) as client:
        assert (await ask(client, schema=SCHEMA)).text == '{"zip": "12345"}'
        assert (await ask(client, schema=SCHEMA, stream=True)).error["code"] == "output_violates_schema"
    assert all(each["response_format"]["json_schema"]["schema"] == SCHEMA for each in provider.bodies)
    assert not any("seed" in each for each in provider.bodies)


async def test_a_responses_schema_stays_strict(over):
    provider, text = (
        Provider(whole('{"zip": "12345"}')),
        {"format": {"type": "json_schema", "schema": SCHEMA}},
    )
    text["format"]["strict"] = True
    async with over(provider) as client:
        await client.post(PATHS["responses"], json={"model": "chat", "input": "Hi", "text": text})
    assert provider.bodies[0]["response_format"]["json_schema"]["strict"] is True


A, B = ({"name": name, "arguments": '{"x": 1}'} for name in "ab")
PIECES = [{"name": "a", "arguments": '{"x"'}, {"name": "b", "arguments": '{"x"'}, {"arguments": ": 1}"}]
CALLS = {
    "whole, with the finish": [chunk({"tool_calls": [{"function": A}, {"function": B}]}, "stop")],
    "under one index": [called(index=0, id="1", function=A), called(index=0, id="2", function=B)],
    "interleaved": [called(index=at % 2, function=PIECES[min(at, 2)]) for at in range(4)],
    "as objects": [called(index=at, function={"name": "ab"[at], "arguments": {"x": 1}}) for at in range(2)],
}


@pytest.mark.parametrize("form", CALLS)
async def test_calls_arrive_whole_however_they_were_sent(over, form):
    tools = [tool(name, x={"type": "integer"}) for name in "ab"]
    async with over(Provider([*CALLS[form], chunk(finish="stop"), DONE])) as client:
        for api in APIS:
            said = await ask(client, api, tools=tools, stream=True)
            assert [(name, json.loads(given)) for name, given in said.calls] == [
                ("a", {"x": 1}),
                ("b", {"x": 1}),
            ]
            assert said.cut is False


async def test_a_stream_may_be_split_anywhere_or_come_in_one_piece(over):
    raw = b": waiting\n\n" + b"".join(whole("Hé", "llo")).replace(b"data: ", b"data:").replace(b"\n", b"\r\n")
    cuts = [sorted(random.Random(seed).sample(range(len(raw)), 12)) for seed in range(5)]
    scripts = [[raw[a:b] for a, b in zip([0, *each], [*each, None], strict=True)] for each in cuts]
    plain = 200, {"choices": [{"message": {"content": "Héllo"}, "finish_reason": "stop"}]}
    async with over(Provider(*scripts, plain)) as client:
        for _ in range(6):
            said = await ask(client, stream=True)
            assert (said.text, said.cut, said.generated > 0) == ("Héllo", False, True)


ENDINGS = {
    "silently": [],
    "with DONE alone": [DONE],
    "by a filter": [chunk(finish="content_filter"), DONE],
    "by an error": [b'data: {"error": {"message": "no %b"}}\n\n' % KEY.encode(), DONE],
    "with nonsense": [b'data: {"choices": [1]}\n\n'],
}


@pytest.mark.parametrize("how", ENDINGS)
async def test_an_unfinished_answer_ends_in_an_error(over, how):
    provider = Provider([*text("Hi"), *ENDINGS[how]])
    async with over(provider) as client:
        for api in APIS:
            said = await ask(client, api, stream=True)
            assert (said.text, said.cut, bool(said.error)) == ("Hi", None, True)
            assert KEY not in str(said.error)
    assert len(provider.bodies) == 4  # none was paid for twice


async def test_usage_and_done_stand_for_a_finish(over):
    async with over(Provider(whole("a", "b", finish=None))) as client:
        assert [(await ask(client, max_tokens=most)).cut for most in (2, 3)] == [True, False]


async def test_a_cut_stream_is_replayed_and_never_prefilled(over):
    provider = Provider([*text("a"), CUT], whole("a", "b"), [*text("a"), CUT], whole("x"))
    async with over(provider) as client:
        assert (await ask(client, stream=True)).text == "ab"
        assert (await ask(client, stream=True)).error["code"] == "backend_failed"
    assert provider.bodies == provider.bodies[:1] * 4


async def test_several_choices_are_served_or_refused(over):
    both = [chunk({"content": "ab"[at]}, "stop", index=at) for at in range(2)]
    async with over(Provider([*both, DONE], whole("a"))) as client:
        assert (await ask(client, n=2, stop=["z"])).text == "ab"
        assert (await ask(client, n=2)).error["param"] == "n"


async def test_an_answer_that_is_stopped_or_left_still_counts(over):
    provider = Provider([*text("one ", "two ", "three"), HANG])
    async with over(provider) as client:
        said = await ask(client, "messages", stop_sequences=["three"])
        assert (said.text, said.generated) == ("one two ", 3)
        response = await client.post(CHAT, json=ASK | {"stream": True})
        await response.content.readuntil(b"three")
        response.close()
        await eventually(lambda: not provider.running and not client.gateway.fleet.status().models[0].busy)
        for record in (await (await client.get("/requests")).json())["requests"]:
            assert (record["usage"]["prompt_tokens"] > 0, record["usage"]["generated_tokens"]) == (True, 3)


async def test_silence_is_borne_until_the_time_of_a_load(over):
    provider = Provider([gate := asyncio.Event(), *whole("Hi")], [HANG])
    async with over(provider, timeouts={"stall": 0.05, "load": 2}) as client:
        asyncio.get_running_loop().call_later(0.4, gate.set)
        assert (await ask(client)).text == "Hi"
        assert (await ask(client)).error["code"] == "backend_stalled"
    assert len(provider.bodies) == 2


async def test_many_requests_run_at_once_and_a_batch_takes_one_slot(over):
    provider = Provider([gate := asyncio.Event(), *whole("Hi")])
    async with over(provider) as client:
        chats = asyncio.gather(*(ask(client) for _ in range(40)))
        await eventually(lambda: provider.running == 40)
        provider.scripts = [(200, {"model": "Big/Model", "data": [{"embedding": [3, 4, 5]}] * 99})]
        response = await client.post(
            "/v1/embeddings", json={"model": "chat", "input": ["a"] * 99, "dimensions": 2}
        )
        answer = await response.json()
        assert (answer["model"], answer["data"]) == ("chat", [{"embedding": [0.6, 0.8]}] * 99)
        gate.set()
        assert {each.text for each in await chats} == {"Hi"}


async def test_no_request_is_sent_during_a_retry_after(over):
    provider = Provider(refusal("slow down", 429, **{"Retry-After": "2"}), whole("Hi"))
    async with over(provider) as client:
        first, second = await ask(client), await ask(client, "messages")
        assert (first.status, first.headers["Retry-After"], "slow down" in first.error["message"]) == (
            429,
            "2",
            True,
        )
        assert (second.status, len(provider.bodies)) == (429, 1)
        await asyncio.sleep(int(second.headers["Retry-After"]))
        assert (await ask(client)).text == "Hi"


async def test_a_front_serves_it_too(over, aiohttp_client):
    provider = Provider(
        whole("Hi"), [*text("a"), CUT], whole("x"), refusal("no", 429, **{"Retry-After": "30"})
    )
    async with over(provider) as node:
        front = Gateway(Settings.model_validate({"nodes": [str(node.make_url(""))], "state": "off"}))
        async with front.running():
            client = await aiohttp_client(front.application())
            said = await ask(client, "messages", stream=True)
            assert (said.text, said.generated) == ("Hi", 1)
            assert (await ask(client, stream=True)).error["code"] == "backend_failed"
            said = await ask(client)
            assert (said.status, said.headers["Retry-After"]) == (429, "30")
            await client.close()
    assert not any(name.startswith("X-Gateway") for each in provider.headers for name in each)


async def test_rerank_is_passed_on_and_a_page_is_no_answer(over):
    ranked = {"results": [{"index": 0, "relevance_score": 0.5}]}
    provider = Provider((200, ranked), (200, "<html>"))
    provider.props = {"query": True, "documents": True}
    async with over(provider) as client:
        body = {"model": "chat", "query": "a", "documents": ["b"]}
        assert await (await client.post("/v1/rerank", json=body)).json() == ranked
        assert (await client.post("/v1/rerank", json=body)).status == 502


async def test_another_server_or_a_fallback_answers_meanwhile(over):
    limited, other = Provider(busy := refusal("no", 429, **{"Retry-After": "60"})), Provider(whole("Hi"))
    async with over(limited, other, model={"fallback": ["spare"], "preload": True}) as client:
        await eventually(lambda: client.gateway.fleet.status().models[0].slots == 128)
        assert [(await ask(client, seed=seed)).text for seed in range(4)] == ["Hi"] * 4
        other.scripts = [busy]
        assert [(await ask(client)).text for _ in range(2)] == ["spare"] * 2
    assert (len(limited.bodies), len(other.bodies)) == (1, 5)


def test_retry_after_is_seconds_or_a_date():
    now = int(time.time())
    given = {
        "7": 7,
        "0.2": 1,
        "": 1,
        "soon": 1,
        "nan": 1,
        "9" * 400: 3600,
        formatdate(now + 30, usegmt=True): 30,
    }
    assert {each: pause_asked(429, {b"retry-after": each.encode()}, now) for each in given} == given
    assert pause_asked(503, {}, now) == pause_asked(400, {b"retry-after": b"5"}, now) == 0


async def test_its_key_shows_nowhere(over, capfd):
    masked = f"{KEY[:9]}***{KEY[-4:]}"
    scripts = [refusal(f"bad '{KEY}' or {masked}", status) for status in (400, 401, 404, 500, 429)]
    async with over(Provider((422, {"detail": [{"input": KEY}]}), *scripts)) as client:
        answers = [await ask(client) for _ in range(6)]
        shown = [await (await client.get(path)).text() for path in ("/status", "/requests", "/metrics")]
    assert [each.status for each in answers] == [400, 400, 502, 502, 502, 429]
    everything = f"{answers} {shown} {capfd.readouterr()}"
    assert KEY[:8] not in everything and KEY[-4:] not in everything.replace("cluster_secret", "")


OVERFLOWS = (
    "This model's maximum context length is 200 tokens. However, your request has 203 input tokens.",
    "This model's maximum context length is 200 tokens. However, your messages resulted in 203 tokens.",
    "prompt is too long: 203 tokens > 200 maximum",
)


async def test_its_overflow_becomes_ours(over):
    async with over(Provider(*map(refusal, (*OVERFLOWS, "Your input exceeds the context window")))) as client:
        for _ in OVERFLOWS:
            error = (await ask(client)).error
            assert (error["code"], error["n_prompt_tokens"], error["n_ctx"]) == (
                "context_length_exceeded",
                203,
                200,
            )
        assert "prompt is too long" in (await ask(client, "messages")).error["message"]


async def test_a_request_is_reworded_where_only_its_spelling_was_refused(over):
    renamed = refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    too_high = refusal("max_tokens is too large: 32000. This model supports at most 16384 completion tokens")
    provider = Provider(renamed, too_high, refusal('"m" does not support thinking'), whole("Hi"))
    provider.props = {"max_completion_tokens": True}
    async with over(provider) as client:
        said = await ask(client, max_tokens=32000, reasoning_effort="high")
        assert (said.text, said.headers["X-Gateway-Ignored"]) == ("Hi", "max_tokens, reasoning_effort")
        await ask(client, max_tokens=5)
    limits = [(each.get("max_tokens"), each.get("max_completion_tokens")) for each in provider.bodies]
    assert limits == [(32000, None), (None, 32000), (None, None), (None, None), (None, 5)]


async def test_a_server_gets_thoughts_and_switches_only_under_names_that_it_has_shown(over):
    provider = Provider([chunk({"reasoning": "Hm."}), *whole("Hi")])
    provider.listed, provider.props = {"max_model_len": 8192}, {"chat_template_kwargs": True}
    earlier = {"role": "assistant", "content": "", "tool_calls": [call("1", "a")]}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    async with over(provider) as client:
        for _ in range(2):
            history = [*ASK["messages"], earlier | {"reasoning_content": "So."}, result]
            await ask(client, messages=history, reasoning_effort="none")
        assert client.gateway.fleet.status().models[0].context == 8192
    assert [each["messages"][1] for each in provider.bodies] == [earlier, earlier | {"reasoning": "So."}]
    assert provider.bodies[0]["chat_template_kwargs"] == {"enable_thinking": False}


async def test_an_image_from_ollamas_api_gets_its_type(over):
    provider = Provider(whole("Hi"))
    async with over(provider) as client:
        await ask(client, "ollama", messages=[{"role": "user", "content": "See", "images": ["iVBORw0K"]}])
    assert provider.bodies[0]["messages"][0]["content"][0]["image_url"] == {
        "url": "data:image/png;base64,iVBORw0K"
    }


async def test_a_server_that_is_not_llama_cpp_names_the_setting(fronted):
    async with fronted(Provider()) as client:
        assert "`api: openai`" in (await ask(client)).error["message"]


def test_a_url_is_an_sdks_base_url():
    given = ["http://a:1", "http://a/v1/", "https://a/v1beta/openai", "https://a/v4/chat/completions"]
    bases = "http://a:1/v1", "http://a/v1", "https://a/v1beta/openai", "https://a/v4"
    assert ModelSettings(api="OpenAI", urls=given).urls == bases
    with pytest.raises(ValidationError, match="query"):
        ModelSettings(api="openai", urls=["https://a/v1?key=1"])


def reporting(**usage):
    return b"data: %b\n\n" % json.dumps({"choices": [], "usage": usage}).encode()


BILL = reporting(prompt_tokens=3000, completion_tokens=9000)
RANK = {"model": "chat", "query": "a", "documents": ["b"]}
RANKED = [{"index": 0, "relevance_score": 0.5}]
STOPPED = ASK | {"max_tokens": 9, "stop_sequences": ["END"]}
BILLED = {
    "a stop sequence": (
        PATHS["messages"],
        STOPPED,
        [*text("a", "END", "b"), chunk(finish="stop"), BILL, DONE],
    ),
    "a filter": (CHAT, ASK, [*text("a"), chunk(finish="content_filter"), BILL, DONE]),
    "no finish": (CHAT, ASK, [*text("a"), BILL]),
    "reasoning apart": (
        CHAT,
        ASK,
        [chunk(finish="stop"), reporting(prompt_tokens=10, completion_tokens=5, total_tokens=12000), DONE],
    ),
    "a ranking": ("/v1/rerank", RANK, (200, {"results": RANKED, "usage": {"total_tokens": 12000}})),
    "vectors": (
        "/v1/embeddings",
        {"model": "chat", "input": "a"},
        (200, {"data": [{"embedding": [1]}], "usage": {"total_tokens": 12000}}),
    ),
}


@pytest.mark.parametrize("case", BILLED)
async def test_a_budget_is_charged_all_that_the_server_reports(over, case, monkeypatch):
    monkeypatch.setattr("gateway.request.openai.channel.LINGER_SECONDS", 0)
    path, body, script = BILLED[case]
    provider, keyed = Provider(script), {"Authorization": "Bearer ann"}
    provider.props = {"query": True, "documents": True}
    async with over(
        provider, api_keys=[{"name": "ann", "key": "ann", "limits": {"tokens": "1000/day"}}]
    ) as client:
        first, second = [await client.post(path, json=body, headers=keyed) for _ in range(2)]
        (used,) = (await (await client.get("/usage", headers=keyed)).json())["usage"]
    assert (first.status, second.status) == ({"a filter": 422, "no finish": 502}.get(case, 200), 429)
    assert used["prompt_tokens"] + used["generated_tokens"] == 12000


async def test_the_servers_counts_replace_those_estimated_for_a_stop_sequence(over):
    async with over(Provider(BILLED["a stop sequence"][2])) as client:
        for stop in ("END", "other"):
            answer = await (
                await client.post(PATHS["messages"], json=STOPPED | {"stop_sequences": [stop]})
            ).json()
            assert answer["usage"] == {
                "input_tokens": 3000,
                "cache_read_input_tokens": 0,
                "output_tokens": 9000,
            }


@pytest.mark.parametrize("status", [500, 502, 503, 404, 401])
async def test_a_server_that_fails_is_passed_over_for_another(over, status):
    bad, good = Provider(refusal("no", status)), Provider(whole("Hi"))
    async with over(bad, good, model={"preload": True}) as client:
        await eventually(lambda: client.gateway.fleet.status().models[0].slots == 128)
        assert [(await ask(client, api, stream=True)).text for api in APIS] == ["Hi"] * 4
        good.scripts, before = bad.scripts, len(bad.bodies)
        assert (await ask(client)).status == (503 if status == 503 else 502)
    assert (before > 0, len(bad.bodies) - before, len(good.bodies)) == (True, 1, 5)


async def test_a_failure_is_not_kept_waiting_for_a_server_that_is_down(over, aiohttp_server, unused_tcp_port):
    bad = await aiohttp_server(Provider(refusal("no", 500)).app)
    urls = [str(bad.make_url("/api/v4")), f"http://127.0.0.1:{unused_tcp_port}/v1"]
    async with over(model={"urls": urls}) as client, asyncio.timeout(20):
        assert {(await ask(client)).status for _ in range(3)} <= {502, 503}


async def test_only_the_calls_that_were_allowed_arrive(over):
    tools = [tool(name, x={"type": "integer"}) for name in "ab"]
    provider = Provider([*CALLS["under one index"], chunk(finish="stop"), DONE])
    provider.props = {"parallel_tool_calls": True}
    async with over(provider) as client:
        said = await ask(client, tools=tools, parallel_tool_calls=False)
        assert [name for name, _ in said.calls] == ["a"]
        said = await ask(client, tools=tools, tool_choice="none")
        assert (said.calls, said.status, "tools" in provider.bodies[-1]) == ([], 422, False)


async def test_a_filters_verdict_is_final(over):
    provider = Provider([*text("a"), chunk(finish="content_filter"), DONE], refusal("Input was flagged", 403))
    async with over(provider, model={"fallback": ["spare"]}) as client:
        filtered, flagged = await ask(client), await ask(client)
    assert (filtered.status, "content_filter" in filtered.error["message"]) == (422, True)
    assert (flagged.status, "flagged" in flagged.error["message"], len(provider.bodies)) == (400, True, 2)


async def test_a_calls_signature_returns_to_its_server_from_any_api(over):
    signature, tools = {"google": {"thought_signature": "S"}}, [tool("a", x={"type": "integer"})]
    provider = Provider([called(id="c1", function=A, extra_content=signature), chunk(finish="stop"), DONE])
    earlier = {"role": "assistant", "content": "", "tool_calls": [call("c1", "a")]}
    history = [*ASK["messages"], earlier, {"role": "tool", "tool_call_id": "c1", "content": "ok"}]
    async with over(provider) as client:
        for stream in (False, True):
            response = await client.post(CHAT, json=ASK | {"tools": tools, "stream": stream})
            assert "thought_signature" in await response.text()
        for api in ("chat", "messages", "responses"):
            await ask(client, api, messages=history, tools=tools)
            assert provider.bodies[-1]["messages"][1]["tool_calls"][0]["extra_content"] == signature, api


async def test_thoughts_may_come_as_parts_and_be_refused_in_a_history(over):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "m."}]}, {"text": "H"}]
    answer = [chunk({"reasoning_content": "H"}), chunk({"content": parts}), *whole("i")]
    provider = Provider(answer, refusal("property 'reasoning_content' is unsupported"), answer)
    earlier = {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}
    async with over(provider) as client:
        for history in ([], [*ASK["messages"], earlier], [*ASK["messages"], earlier]):
            said = await ask(client, messages=[*history, *ASK["messages"]])
            assert (said.reasoning, said.text) == ("Hm.", "Hi")
    assert ["Hm." in str(each) for each in provider.bodies] == [False, True, False, False]


async def test_vectors_and_rankings_must_answer_the_inputs(over):
    strange = [{"index": 1, "relevance_score": 0.5}], [{"index": 0, "score": 0.5}], []
    provider = Provider(
        (200, {"data": [{"embedding": [1]}]}), *((200, {"data": each}) for each in (*strange, RANKED))
    )
    provider.props = {"query": True, "documents": True}
    async with over(provider) as client:
        assert (await client.post("/api/embed", json={"model": "chat", "input": [*"abc"]})).status == 502
        assert [(await client.post("/v2/rerank", json=RANK)).status for _ in strange] == [502] * 3
        assert (await (await client.post("/v2/rerank", json=RANK)).json())["results"] == RANKED


async def test_options_that_a_strict_provider_lacks_are_named_and_do_not_hide_its_answer(over):
    provider = Provider(whole("Hi"), (200, {"data": [{"embedding": [1]}]}), refusal(OVERFLOWS[0]))
    async with over(provider) as client:
        assert (await ask(client, service_tier="flex")).headers["X-Gateway-Ignored"] == "service_tier"
        body = {"model": "chat", "input": "a"}
        response = await client.post("/v1/embeddings", json=body | {"truncate_prompt_tokens": 9})
        assert (response.status, response.headers["X-Gateway-Ignored"]) == (200, "truncate_prompt_tokens")
        assert "200" in (await (await client.post("/api/embed", json=body)).json())["error"]


async def test_only_an_admin_is_told_a_servers_address(over, unused_tcp_port):
    keys, address = (
        [{"name": "boss", "key": "boss", "admin": True}, {"name": "ann", "key": "ann"}],
        f"127.0.0.1:{unused_tcp_port}",
    )
    async with over(model={"urls": [f"http://{address}/v1"]}, api_keys=keys) as client:
        for key in ("ann", "boss"):
            said = await ask(client, headers=(keyed := {"Authorization": f"Bearer {key}"}))
            assert (said.status, address in said.error["message"]) == (503, key == "boss")
            for path in ("/status", "/requests"):
                assert (address in await (await client.get(path, headers=keyed)).text()) == (key == "boss")


async def test_a_request_is_listed_under_a_model_that_could_not_be_fetched(fronted, tmp_path):
    (file := tmp_path / "broken.gguf").write_text("no model")
    models = {"broken": {"source": str(file), "fallback": ["chat"]}}
    async with fronted(Scripted(whole("Hi")), models=models) as client:
        assert (await ask(client, model="broken")).text == "Hi"
        assert len((await (await client.get("/requests?model=broken")).json())["requests"]) == 1
