"""Legal input that is large or slow takes only its own key's share."""

import asyncio
import gzip
import json
import socket

import aiohttp
import psutil
import pytest

from tests.chaos.cases import CHAT
from tests.chaos.neighbour import KEYS, LINES, POEM, bearer, packed, peak_memory, slow_schema
from tests.support.answers import chat, read
from tests.support.models.puppet import puppet_model
from tests.support.scripted import Scripted, eventually, metric, text, whole
from tests.support.served import Served

GZIP = {"Content-Encoding": "gzip"}
BUDGET = {"api_keys": KEYS, "limits": {"bodies": "1MiB"}}


@pytest.fixture(scope="module")
def served(fetched):
    config = {"models": {"chat": puppet_model(POEM, preload=True)}, "api_keys": KEYS}
    with Served(config, key="good-key") as served:
        yield served


def padded(size, **fields):
    return chat(metadata={"padding": "x" * size}, **fields)


@pytest.mark.parametrize(("stop", "finish"), [("HALT", "length"), ("absent", "stop")])
def test_a_long_answer_is_finished_only_if_it_reaches_the_end_of_its_grammar(served, stop, finish):
    answer = read(served.post(CHAT, chat(grammar=LINES, stop=stop, stream=True)))
    assert len(answer.text) > 4500
    assert (answer.finish, answer.text.endswith("\nEND")) == (finish, finish == "stop")


async def test_a_check_passes_the_many_of_another_key(served):
    """They are too quick to be moved to the slow lane, even on a busy machine."""

    async def check(key, schema):
        async with http.post("/grammar", json={"json_schema": schema}, headers=bearer(key)) as response:
            assert response.status == 200

    async with aiohttp.ClientSession(served.url) as http:
        slow = [asyncio.create_task(check("hostile", slow_schema(at, 30))) for at in range(96)]
        await asyncio.wait(slow, return_when=asyncio.FIRST_COMPLETED)
        await check("good", {"enum": ["mine"]})
        assert sum(each.done() for each in slow) < 72
        for each in slow:
            each.cancel()
    await eventually(lambda: not served.metric("checks_waiting"))


async def test_large_bodies_together_take_little_more_memory_than_two(served):
    async def send():
        async with http.post(CHAT, data=body, headers=GZIP | bearer("hostile")) as response:
            return (await response.json())["error"]["code"]

    body = packed()
    async with aiohttp.ClientSession(served.url) as http:
        sending = [asyncio.create_task(send()) for _ in range(10)]
        for done in asyncio.as_completed(sending):
            if (code := await done) != "queue_full":
                break
        for each in sending:  # the next would have to wait out the rest that follows a large body
            each.cancel()
    assert peak_memory(served.process.pid) < 700 * 2**20
    assert code == "context_length_exceeded"
    await eventually(lambda: not served.metric("body_bytes"))


def test_refused_bodies_do_not_pile_up(served):
    body = chat("\N{LLAMA}" + "x" * 6_000_000, model="absent")
    gateway, resident = psutil.Process(served.process.pid), []
    for _ in range(11):
        assert served.post(CHAT, body).status_code == 404
        resident.append(gateway.memory_info().rss)
    assert resident[-1] - resident[1] < 150 * 2**20  # each takes about 23


async def test_a_body_waits_for_its_keys_share_and_others_pass(fronted):
    go = asyncio.Event()
    async with fronted(Scripted([*text("a"), go, *whole()], whole("a")), **BUDGET) as client:
        client.session.headers.update(bearer("hostile"))
        share = client.gateway.edge.bodies.share
        first = await client.post(CHAT, json=padded(500_000, stream=True))
        second, leaver = (
            asyncio.create_task(client.post(CHAT, json=padded(size))) for size in (5 * 10**5, 30_000)
        )
        await eventually(lambda: share.waiting)
        leaver.cancel()
        assert (await client.post(CHAT, json=padded(500_000), headers=bearer("good"))).status == 200
        assert (await client.post(CHAT, json=chat())).status == 200
        assert not second.done()
        go.set()
        assert (await first.read()).endswith(b"[DONE]\n\n") and (await second).status == 200
        assert await metric(client, "body_bytes") == await metric(client, "bodies_waiting") == 0


@pytest.mark.parametrize(
    "request_",
    [
        {"json": padded(500_000)},
        {"data": gzip.compress(json.dumps(padded(900_000)).encode()), "headers": GZIP},
        {"json": chat(metadata=[{}] * 20_000)},
    ],
    ids=["waits too long", "inflates", "tiny values"],
)
async def test_a_body_that_finds_no_room_gets_429(fronted, request_):
    go = asyncio.Event()
    backend = Scripted([*text("a"), go, *whole()], whole("a"))
    async with fronted(backend, timeouts={"queue": 0.3}, limits={"bodies": "1MiB"}) as client:
        first = await client.post(CHAT, json=padded(500_000, stream=True))
        refused = await client.post(CHAT, **request_)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        go.set()
        await first.read()
        assert (await client.post(CHAT, **request_)).status == 200


async def test_a_compressed_body_goes_on_if_room_comes_soon(fronted):
    go = asyncio.Event()
    async with fronted(Scripted([*text("a"), go, *whole()], whole("a")), limits={"bodies": "1MiB"}) as client:
        share = client.gateway.edge.bodies.share
        first = await client.post(CHAT, json=padded(500_000, stream=True))
        held, body = share.used, gzip.compress(json.dumps(padded(900_000)).encode())
        second = asyncio.create_task(client.post(CHAT, data=body, headers=GZIP))
        await eventually(lambda: share.used > held or second.done())
        go.set()
        await first.read()
        assert (await second).status == 200


async def ask_without_reading(client):
    connection = socket.create_connection((client.host, client.port))
    connection.setblocking(False)
    reader, writer = await asyncio.open_connection(sock=connection)
    body = b'{"input": "a"}'
    writer.write(b"POST /v1/embeddings HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    await reader.readline()
    return reader, writer


@pytest.mark.parametrize(
    ("config", "clients"), [({"timeouts": {"client": 0.3}}, 1), ({"limits": {"bodies": "32MiB"}}, 2)]
)
async def test_a_plain_response_that_is_not_read_is_dropped(fronted, config, clients):
    answer = {"data": "x" * 20_000_000}
    async with fronted(Scripted((200, answer)), **config) as client:
        connections = [await ask_without_reading(client) for _ in range(clients)]
        await eventually(lambda: len(client.server.runner.server.connections) < clients)
        reader, _ = connections[-1]
        assert len(await reader.read()) < 20_000_000
        for _, writer in connections:
            writer.close()
        assert await (await client.post("/v1/embeddings", json={"input": "a"})).json() == answer


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/embeddings", {"input": ["a"] * 2049}), ("/v1/rerank", {"query": "a", "documents": ["a"] * 2049})],
)
async def test_too_many_inputs_are_too_large(fronted, path, body):
    async with fronted(Scripted((200, {}))) as client:
        response = await client.post(path, json=body)
        assert (response.status, (await response.json())["error"]["code"]) == (413, "request_too_large")
