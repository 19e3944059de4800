"""Patterns as aliases and in grants, on a node and through a front."""

import contextlib

import pytest

from gateway.app import Gateway
from gateway.config.settings import Settings
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.scripted import Scripted, eventually, whole

GRANTS = {"all": ["*"], "family": ["claude-*"], "one": ["claude-opus-4"]}
KEYS = [{"name": name, "key": name, "models": models} for name, models in GRANTS.items()]


@pytest.fixture(params=["node", "front"])
async def served(request, aiohttp_server, aiohttp_client):
    backend = Scripted(whole("fine"))
    urls = [str((await aiohttp_server(backend.app)).make_url(""))]
    aliases = {"large": ["claude-*"], "small": ["claude-*haiku*"], "other": ["gpt-*"]}
    models = {name: {"urls": urls, "aliases": each} for name, each in aliases.items()}
    async with contextlib.AsyncExitStack() as running:

        async def start(config):
            gateway = Gateway(Settings.model_validate(config))
            await running.enter_async_context(gateway.running())
            await eventually(lambda: gateway.fleet.status().models)
            return await aiohttp_client(gateway.application())

        if request.param == "node":
            yield await start({"models": models, "api_keys": KEYS}), backend
        else:
            node = await start({"models": models, "cluster_secret": SECRET})
            yield await start(front_config([str(node.make_url(""))], api_keys=KEYS)), backend


async def test_a_request_and_a_look_up_reach_the_same_model(served):
    client, backend = served
    for key, name, model, status in [
        ("all", "claude-opus-4", "large", 200),
        ("all", "gpt-5", "other", 200),
        ("all", "gemini", None, 404),
        ("family", "Claude-3-Haiku:latest", "small", 200),
        ("family", "gpt-5", None, 403),
        ("one", "claude-sonnet-4", "large", 200),
        ("one", "claude-haiku-4", None, 403),  # although the wider pattern is of a model that it may use
    ]:
        headers = {"X-Api-Key": key}
        backend.bodies.clear()
        answer = await client.post("/v1/chat/completions", json=chat(model=name), headers=headers)
        assert (answer.status, [body["model"] for body in backend.bodies]) == (status, [model] * bool(model))
        assert (await (await client.get(f"/v1/models/{name}", headers=headers)).json()).get("id") == model
        assert (await client.post("/api/show", json={"model": name}, headers=headers)).status == status


async def test_a_key_is_shown_the_models_that_its_patterns_grant(served):
    for key, models in (("family", ["large", "small"]), ("one", ["large"])):
        listed = await (await served[0].get("/v1/models", headers={"X-Api-Key": key})).json()
        assert [model["id"] for model in listed["data"]] == models
