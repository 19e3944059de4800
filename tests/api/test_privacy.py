"""What one key can learn of another, or do to it."""

import asyncio
import contextlib
import json
import re

import pytest
from aiohttp.test_utils import TestClient, TestServer

from gateway.app import Gateway
from gateway.config.load import Sources
from gateway.config.settings import Settings
from tests.support.answers import chat
from tests.support.models.puppet import puppet_model
from tests.support.node import node, until
from tests.support.scripted import Scripted, metric, text, whole

PATH = "/v1/chat/completions"
KEYS = [
    {"name": "boss-name", "key": "boss", "admin": True},
    {"name": "rival-name", "key": "rival", "limits": {"tokens": "1M/day"}},
    {"name": "scraper-name", "key": "scraper", "models": []},
    {"name": "plain", "key": "plain", "models": ["chat", "held", "broken"]},
]
GUARDS = {"api_keys": KEYS, "anonymous": {"models": ["chat", "held", "broken"]}}
EMPTY_OBJECT = {"type": "json_schema", "json_schema": {"schema": {"type": "object", "maxProperties": 0}}}


def by(key, **headers):
    return ({"X-Api-Key": key} if key else {}) | headers


@contextlib.asynccontextmanager
async def serving(settings, sources=None):
    gateway = Gateway(settings, sources)
    async with gateway.running(), TestClient(TestServer(gateway.application())) as client:
        client.gateway = gateway
        yield client


async def everything(client, key):
    """The answer of every GET route, by URL."""
    paths = (await (await client.get("/openapi.json")).json())["paths"]
    values = {"{id}": ["of-rival", "of-plain", "of-"], "{name}": ["chat", "broken", "main.js"]}
    answers = {}
    for path in (path for path, methods in paths.items() if "get" in methods):
        variable = "".join(re.findall(r"\{\w+\}", path))
        for filled in [path.replace(variable, each) for each in values[variable]] if variable else [path]:
            for query in ("", "?model=held", "?key=rival-name", "?id=of-rival", "?format=csv"):
                answers[filled + query] = await (await client.get(filled + query, headers=by(key))).text()
    return answers


@pytest.mark.parametrize("role", ["node", "front"])
async def test_no_route_shows_another_keys_name_or_anyones_text(fetched, aiohttp_server, tmp_path, role):
    release = asyncio.Event()
    backend = Scripted(whole('{"said-text": "said-text"}'))
    urls = [str((await aiohttp_server(backend.app)).make_url(""))]
    (tmp_path / "own-path").symlink_to(fetched[None].server)
    (tmp_path / "own-path.gguf").write_text("no model")
    models = {
        "chat": puppet_model("said-text", preload=True, llama_server=str(tmp_path / "own-path")),
        "held": {"urls": urls, "fallback": ["hidden-model"]},
        "hidden-model": {"base": "chat"},
        "broken": {"source": str(tmp_path / "own-path.gguf")},
    }
    config = {"models": models, "cluster_secret": "secret", "state": str(tmp_path / "node")}
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(serving(Settings.model_validate(config | GUARDS)))
        pool, address = client.gateway.fleet, f"127.0.0.1:{client.port}"
        await until(lambda: pool.status().ready)
        models["chat"]["args"] = ["--own-path"]
        pool.configure(Settings.model_validate(config))
        await until(lambda: pool.status().models[0].change_error)
        if role == "front":
            front = {"nodes": [f"http://{address}"], "cluster_secret": "secret", "state": str(tmp_path)}
            client = await stack.enter_async_context(serving(Settings.model_validate(front | GUARDS)))

        async def send(key, **fields):
            headers = by(key, **{"X-Request-Id": f"of-{key}"})
            return await client.post(PATH, json=chat("asked-text", **fields), headers=headers)

        for key in ("rival", "plain", ""):
            assert (await send(key, model="chat")).status == 200
            assert (await send(key, model="hidden-model")).status == (200 if key == "rival" else 403)
            failed = await send(key, model="held", response_format=EMPTY_OBJECT)
            assert "said-text" in await failed.text() and failed.status == 422
        assert (await send("rival", model="broken")).status == 503
        backend.scripts = [[*text("said-text"), release, *whole("a")[1:]]]
        stack.callback(release.set)
        stream = await send("rival", model="held", stream=True)
        await until(
            lambda: (
                [m.name for m in client.gateway.fleet.status().models if m.busy or m.error]
                == ["held", "broken"]
            )
        )

        for key in ("boss", "plain", ""):  # before the walks' own refusals push these out
            events = await (await client.get("/status", headers=by(key))).text()
            assert "output_violates_schema" in events and "said-text" not in events
        admins = "".join((await everything(client, "boss")).values())
        private = ["rival-name", "boss-name", "own-path", *([address] if role == "front" else [])]
        assert all(each in admins for each in private) and not re.search("said-text|asked-text", admins)
        for key in ("plain", ""):
            answers = await everything(client, key)
            assert f"of-{key}" in answers["/requests"]
            for url, answer in answers.items():
                assert not re.findall("|".join([*private, "scraper-name", "said-text|asked-text"]), answer), (
                    url
                )
        assert "hidden-model" not in (scraped := (await everything(client, "plain"))["/metrics"])
        assert 'key="plain"' in scraped
        assert 'key="rival-name"' in await (await client.get("/metrics", headers=by("scraper"))).text()
        release.set()
        await stream.read()


async def test_a_key_that_moves_up_the_list_inherits_nothing(aiohttp_server, tmp_path):
    release = asyncio.Event()
    server = await aiohttp_server(Scripted(whole("a"), [*text("a"), release, *whole("a")[1:]]).app)
    config = {"models": {"chat": {"urls": [str(server.make_url(""))]}}, "state": "off"}
    (file := tmp_path / "gateway.yaml").write_text(json.dumps(config | {"api_keys": ["first", "second"]}))
    async with serving(Sources(file).load(), Sources(file)) as client:
        for body in (chat(), chat(model="unknown"), chat(stream=True)):
            last = await client.post(PATH, json=body, headers=by("first"))
        file.write_text(json.dumps(config | {"api_keys": ["second"]}))
        assert client.gateway.reload() is None
        status = await (await client.get("/status", headers=by("second"))).json()
        [replica] = status["models"][0]["replicas"]
        assert (status["events"], replica["busy"], replica["holders"]) == ([], 1, {})
        assert "key=" not in await (await client.get("/metrics", headers=by("second"))).text()
        release.set()
        await last.read()


@pytest.mark.parametrize("key", ["plain", ""])
async def test_only_an_admin_decides_how_long_a_model_stays(fetched, key):
    models = {"chat": puppet_model(preload=True), "held": puppet_model(keep_alive="10m")}
    async with node(models, **GUARDS) as running:

        async def ask(path, key, **body):
            answer = await running.client.post(path, json=body | {"stream": False}, headers=by(key))
            return json.loads(await answer.text())["done_reason"]

        for name in models:
            assert await ask("/api/generate", "rival", model=name) == "load"
            for keep_alive in (0, "1s", "5h", -1):
                given = {"model": name, "keep_alive": keep_alive}
                for path, body in (("/api/generate", {"prompt": "Hi"}), ("/api/chat", chat())):
                    for fields in (body | given, given):
                        assert await ask(path, key, **fields) != "unload"
                        left = running.model(name).expires_in
                        assert name in running.loaded() and (
                            left is None if name == "chat" else 500 < left <= 600
                        )
        assert await ask("/api/chat", key, model="held", keep_alive=0) == "kept"
        assert await ask("/api/chat", "boss", model="held", keep_alive=0) == "unload"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": EMPTY_OBJECT},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]},
        {"grammar": "root ::= ("},
    ],
    ids=lambda fields: next(iter(fields)),
)
@pytest.mark.parametrize("share", [False, True])
async def test_a_verdict_is_reused_only_by_those_who_share_prompts(fronted, fields, share):
    config = {"prompt_cache": {"share": True}} if share else {}
    async with fronted(Scripted(whole("{}")), api_keys=KEYS, open=["metrics"], **config) as client:
        sizes = []
        for key in ("rival", "rival", "plain"):
            await client.post(PATH, json=chat(**fields), headers=by(key))
            sizes.append(await metric(client, "verdict_cache_bytes"))
    assert sizes[0] and sizes == [sizes[0], sizes[0], sizes[0] * (1 if share else 2)]


async def test_shedding_a_request_builds_no_status(fronted, monkeypatch):
    release = asyncio.Event()
    backend = Scripted([*text("a"), release, *whole("a")[1:]], slots=1)
    async with fronted(backend, limits={"queue": 1}) as client:
        fleet, built = client.gateway.fleet, []
        first = await client.post(PATH, json=chat(stream=True))
        second = asyncio.ensure_future(client.post(PATH, json=chat()))
        await until(lambda: fleet.status().models[0].queued)
        status = fleet.status
        monkeypatch.setattr(fleet, "status", lambda: built.append(1) or status())
        shed = await client.post(PATH, json=chat())
        release.set()
        await asyncio.gather(first.read(), second)
    assert (shed.status, built) == (429, [])
