"""A backend that fails goes out of service whenever its client leaves, and stays out while it hangs."""

import asyncio

import pytest

from tests.support.answers import chat
from tests.support.scripted import CUT, HANG, Scripted, eventually, text, whole

PATH = "/v1/chat/completions"
STALL = 2


@pytest.fixture
def backend():
    return Scripted(whole("fine"), slots=1)


@pytest.fixture
async def client(fronted, backend):
    async with fronted(backend, timeouts={"stall": STALL}) as client:
        assert (await client.post(PATH, json=chat())).status == 200
        backend.paths.clear()
        yield client


async def begin(client, backend, *ending):
    backend.scripts = [[*text("Hello"), *ending]]
    return await client.post(PATH, json=chat(stream=True))


async def cause_of_failure(client):
    async with asyncio.timeout(30):
        while not (events := (await (await client.get("/status")).json())["events"]):
            await asyncio.sleep(0.02)
    return events[0]["reason"]


@pytest.mark.parametrize("share", [0, 0.6], ids=["early", "late"])
async def test_a_hang_is_declared_although_the_client_leaves_during_a_look(client, backend, share):
    backend.gates["/slots"] = asyncio.Event()
    response = await begin(client, backend, HANG)
    await eventually(lambda: "/slots" in backend.paths)
    await asyncio.sleep(share * STALL)
    response.close()
    assert await cause_of_failure(client) == "stall"


async def test_a_look_from_before_the_client_left_clears_nobody(client, backend):
    earlier = backend.gates["/slots"] = asyncio.Event()
    response = await begin(client, backend, HANG)
    await eventually(lambda: "/slots" in backend.paths)
    backend.gates["/slots"] = asyncio.Event()
    response.close()
    await eventually(lambda: not backend.running)
    earlier.set()
    assert await cause_of_failure(client) == "stall"


async def test_a_hang_a_token_after_the_client_left_is_declared(client, backend):
    backend.working = True
    first = backend.gates["/slots"] = asyncio.Event()
    (await begin(client, backend, HANG)).close()
    await eventually(lambda: "/slots" in backend.paths)
    backend.gates["/slots"] = asyncio.Event()
    first.set()
    assert await cause_of_failure(client) == "stall"


async def test_a_diagnosis_is_finished_although_the_client_leaves_during_it(client, backend):
    backend.gates["/health"], doomed = asyncio.Event(), asyncio.Event()
    response = await begin(client, backend, doomed, CUT)
    doomed.set()
    await eventually(lambda: "/health" in backend.paths)
    response.close()
    assert await cause_of_failure(client) == "lost"


@pytest.mark.parametrize("working", [False, True], ids=["idle", "busy with others"])
async def test_a_backend_that_answers_keeps_serving_after_a_client_left(client, backend, working):
    backend.working = working
    (await begin(client, backend, HANG)).close()
    await eventually(lambda: "/slots" in backend.paths)
    backend.scripts = [whole("fine")]
    assert (await client.post(PATH, json=chat())).status == 200
    assert "/props" not in backend.paths


@pytest.mark.parametrize(
    ("kind", "path"), [(None, "/completion"), ("embedding", "/v1/embeddings"), ("rerank", "/v1/rerank")]
)
async def test_a_server_without_slots_must_do_some_work_before_it_serves(fronted, kind, path):
    unstuck = asyncio.Event()
    backend = Scripted([unstuck])
    backend.statuses["/slots"] = 501
    async with fronted(backend, {"preload": True, "kind": kind}) as client:
        await eventually(lambda: backend.running)
        assert (backend.paths[-1], (await client.get("/ready")).status) == (path, 503)
        unstuck.set()
        await eventually(lambda: client.gateway.fleet.status().ready)


async def test_one_outage_of_three_servers_convicts_nobody(aiohttp_server, fronted):
    over = asyncio.Event()
    backends = [Scripted([over, *whole("fine")]) for _ in range(3)]
    urls = [str((await aiohttp_server(each.app)).make_url("")) for each in backends]
    async with fronted(Scripted(), {"urls": urls, "preload": True}, timeouts={"stall": 1}) as client:
        await eventually(lambda: client.gateway.fleet.status().models[0].slots == 6)
        for each in backends:
            each.gates["/slots"] = over
        assert (await (await client.post(PATH, json=chat())).json())["error"]["code"] == "model_unavailable"
        over.set()
        await eventually(lambda: client.gateway.fleet.status().models[0].slots)
        assert (await client.post(PATH, json=chat())).status == 200


async def test_a_request_that_stalls_a_well_server_three_times_is_convicted(fronted):
    async with fronted(Scripted([HANG]), timeouts={"stall": 1}) as client:
        assert (await (await client.post(PATH, json=chat())).json())["error"]["code"] == "request_quarantined"


@pytest.mark.parametrize("statuses", [{"/slots": 504}, {"/slots": 501, "/completion": 504}])
async def test_a_proxys_timeout_is_no_answer(fronted, backend, statuses):
    backend.statuses = statuses
    async with fronted(backend, {"preload": True}) as client:
        assert await cause_of_failure(client) == "model_unavailable"
