"""Plain answers share a budget of memory, and a seeded answer is known as one."""

import asyncio

import pytest

from tests.support.answers import chat
from tests.support.scripted import HANG, Scripted, eventually, text, whole

PATH = "/v1/chat/completions"
LONG = ["word " * 2000] * 100  # a megabyte


@pytest.mark.parametrize("second", [whole(*LONG), (200, {"data": LONG})], ids=["generated", "vectors"])
async def test_a_plain_answer_that_finds_no_memory_is_refused(fronted, second):
    go = asyncio.Event()
    backend = Scripted([*text(*LONG), go, *whole()[1:]], second)
    async with fronted(backend, limits={"bodies": "128KiB"}) as client:

        def send():
            if isinstance(second, list):
                return client.post(PATH, json=chat())
            return client.post("/v1/embeddings", json={"input": "a"})

        first = asyncio.ensure_future(client.post(PATH, json=chat()))
        await eventually(lambda: any(tokens() > 90 for tokens in client.gateway.observer.generating.values()))
        refused = await send()
        go.set()
        assert (refused.status, (await first).status, (await send()).status) == (429, 200, 200)
        assert "`limits.bodies`" in await refused.text()


@pytest.mark.parametrize(
    ("fields", "model", "seeded"),
    [
        ({}, {}, False),
        ({"seed": -1}, {}, False),
        ({"seed": 7, "temperature": 0}, {}, False),
        ({"seed": 7}, {}, True),
        ({}, {"defaults": {"seed": 7}}, True),
    ],
)
async def test_only_a_seed_that_was_chosen_keeps_an_answer_from_pausing(fronted, fields, model, seeded):
    backend = Scripted([b'data: {"choices": [{"text": "a"}]}\n\n', HANG])
    async with fronted(backend, model) as client:
        body = {"prompt": "a", "stream": True, "service_tier": "flex"} | fields
        async with client.post("/v1/completions", json=body):
            (ticket,) = client.gateway.fleet.scheduler.replicas[0].tickets
            assert (ticket.may_pause, ticket.demand.seeded) == (True, seeded)
