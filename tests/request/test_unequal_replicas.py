"""Servers behind one model's `urls` may differ. A request goes to one that can serve it."""

import asyncio
import contextlib

import pytest

from tests.support.answers import chat
from tests.support.scripted import Scripted, eventually, text, whole

PATH = "/v1/chat/completions"
LONG = chat("word " * 500)


@pytest.fixture
async def pair(aiohttp_server, fronted):
    @contextlib.asynccontextmanager
    async def start(last):
        """A small and a large server, of which `last` is still loading."""
        backends = {
            "small": Scripted(whole("a"), slots=1, n_ctx=100),
            "large": Scripted(whole("a"), n_ctx=1000),
        }
        servers = {name: await aiohttp_server(each.app) for name, each in backends.items()}
        backends[last].gates["/props"] = asyncio.Event()
        urls = [str(each.make_url("")) for each in servers.values()]
        async with fronted(Scripted(), {"urls": urls, "preload": True}) as client:
            client.servers = servers
            await eventually(lambda: client.gateway.fleet.status().models[0].slots)
            yield client, backends["small"], backends["large"]

    return start


async def all_up(client, *backends):
    for each in backends:
        each.gates.get("/props", asyncio.Event()).set()
    await eventually(lambda: client.gateway.fleet.status().models[0].slots == 3)


@pytest.mark.parametrize("last", ["small", "large"])
async def test_a_request_goes_to_a_replica_that_it_fits(pair, last):
    async with pair(last) as (client, small, large):
        await all_up(client, small, large)
        for body in [LONG, chat(id_slot=1)] * 3:
            assert (await client.post(PATH, json=body)).status == 200
        assert (len(small.bodies), len(large.bodies)) == (0, 6)
        error = (await (await client.post(PATH, json=chat("word " * 1000))).json())["error"]
        assert (error["code"], error["n_ctx"]) == ("context_length_exceeded", 1000)
        assert client.gateway.fleet.status().models[0].context == 1000


async def test_a_long_prompt_waits_for_the_large_replica_that_is_coming_up(pair):
    async with pair("large") as (client, small, large):
        asking = asyncio.ensure_future(client.post(PATH, json=LONG))
        await eventually(lambda: "/tokenize" in small.paths)
        await all_up(client, large)
        assert (await asking).status == 200


async def test_waiting_for_the_large_replica_does_not_keep_others_from_the_small(pair):
    async with pair("large") as (client, small, large):
        await all_up(client, large)
        go = asyncio.Event()
        large.scripts = [[*text("a"), go, *whole()[1:]]]
        long = asyncio.gather(*(client.post(PATH, json=LONG) for _ in range(3)))
        await eventually(lambda: large.running == 2 and client.gateway.fleet.status().models[0].queued)
        assert (await client.post(PATH, json=chat())).status == 200
        go.set()
        assert [each.status for each in await long] == [200] * 3
        assert len(small.bodies) == 1


async def test_a_request_that_only_a_lost_replica_fits_is_told_so(pair):
    async with pair("large") as (client, _, large), asyncio.timeout(30):
        await all_up(client, large)
        await client.servers["large"].close()
        assert (await (await client.post(PATH, json=LONG)).json())["error"]["code"] == "model_unavailable"
        assert (await client.post(PATH, json=chat())).status == 200
