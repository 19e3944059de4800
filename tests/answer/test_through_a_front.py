"""What holds on a node holds through a front: tokens are counted as they come, and its seed is kept."""

import asyncio
import contextlib

import pytest

from gateway.app import Gateway
from gateway.config.settings import Settings
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.scripted import CUT, Scripted, chunk, metric, text, whole

PATH = "/v1/chat/completions"
WORDS = ["a"] * 20


@pytest.fixture(params=["node", "front"])
def served(request, fronted, aiohttp_client):
    @contextlib.asynccontextmanager
    async def start(backend):
        if request.param == "node":
            async with fronted(backend) as client:
                yield client
            return
        async with fronted(backend, cluster_secret=SECRET) as node:
            front = Gateway(Settings.model_validate(front_config([str(node.make_url(""))])))
            async with front.running():
                yield await aiohttp_client(front.application())

    return start


async def reaches(client, name, value):
    async with asyncio.timeout(10):
        while await metric(client, name) != value:
            await asyncio.sleep(0.01)


async def test_a_long_stream_is_counted_while_it_runs_and_only_once(served):
    go = asyncio.Event()
    async with served(Scripted([*text(*WORDS), go, *whole(*WORDS, "b")[-3:]])) as client:
        response = await client.post(PATH, json=chat(stream=True, stream_options={"include_usage": True}))
        await reaches(client, "generated_tokens_total", 20)
        go.set()
        await response.read()
        assert [await metric(client, f"{each}_tokens_total") for each in ("prompt", "generated")] == [10, 21]


async def test_an_abandoned_stream_counts_its_prompt_and_its_tokens(served):
    async with served(Scripted([*text(*WORDS), asyncio.Event()])) as client:
        response = await client.post(PATH, json=chat("one two three", stream=True))
        for _ in range(21):
            await response.content.readuntil(b"\n\n")
        response.close()
        await reaches(client, "prompt_tokens_total", 3)
        assert await metric(client, "generated_tokens_total") == 20


async def test_a_stream_that_ends_in_an_error_counts_its_tokens(served):
    async with served(
        Scripted([*text(*WORDS), b'data: {"error": {"code": 500, "message": "no"}}\n\n'])
    ) as client:
        assert "generation_failed" in await (await client.post(PATH, json=chat(stream=True))).text()
        assert await metric(client, "generated_tokens_total") == 20


@pytest.mark.parametrize(("asked", "used"), [(None, 7), (9, 9)])
async def test_a_backends_own_seed_holds_unless_the_request_has_one(served, asked, used):
    backend = Scripted(whole("a"))
    backend.props |= {"default_generation_settings": {"n_ctx": 4096, "params": {"seed": 7}}}
    async with served(backend) as client:
        await (await client.post(PATH, json=chat(stream=True, seed=asked))).read()
    assert backend.bodies[0]["seed"] == used


async def test_without_one_each_request_has_a_seed_that_its_replays_share(served):
    thought = chunk({"reasoning_content": "hm"})
    no_memory = 500, {"error": {"code": 500, "message": "out of memory"}}
    backend = Scripted([thought, CUT], [thought, *whole("so")], no_memory)
    async with served(backend) as client:
        for _ in range(2):
            await (await client.post(PATH, json=chat(stream=True))).read()
    first, replay, other, *_ = (body["seed"] for body in backend.bodies)
    assert first == replay != other
