"""`spill_after`, on a node and through a front."""

import asyncio
import contextlib

import pytest

from gateway.app import Gateway
from gateway.config.settings import Settings
from tests.support.scripted import Scripted, eventually, metric, whole

KEYS = [
    {"name": "a", "key": "every-model", "admin": True},
    {"name": "b", "key": "chat-alone", "models": ["chat"]},
]
SECRET = "between-front-and-node"


@pytest.fixture(params=["node", "front"])
async def scene(request, fronted, aiohttp_server, aiohttp_client):
    """`chat` has one slot and `spare` two, with less context. Each answers once its `gate` is set."""
    chat, spare = Scripted(slots=1), Scripted(slots=2, n_ctx=256)
    for each in (chat, spare):
        each.gate = asyncio.Event()
        each.scripts = [[each.gate, *whole("Hi")]]
    models = {"spare": {"urls": [str((await aiohttp_server(spare.app)).make_url(""))]}}
    model = {"fallback": ["spare"], "spill_after": 0.05, "preload": True}
    async with contextlib.AsyncExitStack() as stack:
        node = client = await stack.enter_async_context(
            fronted(chat, model, models=models, api_keys=KEYS, cluster_secret=SECRET)
        )
        if request.param == "front":
            config = {
                "nodes": [str(node.make_url(""))],
                "cluster_secret": SECRET,
                "api_keys": KEYS,
                "state": "off",
            }
            front = Gateway(Settings.model_validate(config))
            await stack.enter_async_context(front.running())
            client = await aiohttp_client(front.application())
            stack.push_async_callback(client.close)
        client.session.headers["Authorization"] = "Bearer every-model"
        client.queued = lambda name: next(
            each.queued for each in node.gateway.fleet.status().models if each.name == name
        )
        await eventually(lambda: node.gateway.fleet.status().ready)
        yield client, chat, spare
        chat.gate.set()
        spare.gate.set()


async def ask(client, content, key="every-model", stream=False):
    body = {"model": "chat", "messages": [{"role": "user", "content": content}], "stream": stream}
    response = await client.post(
        "/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"}
    )
    assert (response.status, "Hi" in await response.text()) == (200, True), await response.text()
    return response.headers.get("X-Gateway-Model", "chat")


async def in_turn(client, chat, spare, *requests):
    """Each is sent when the one before is queued or running."""
    tasks = []
    for each in requests:
        tasks.append(asyncio.create_task(each))
        await eventually(lambda: chat.running + spare.running + client.queued("chat") == len(tasks))
    return asyncio.gather(*tasks)


def asked(backend):
    return [body["messages"][0]["content"][0] for body in backend.bodies]


async def test_as_many_spill_as_there_is_room_for_and_the_rest_keep_their_places(scene):
    client, chat, spare = scene
    answers = await in_turn(*scene, *(ask(client, each, stream=each in "bdf") for each in "abcdef"))
    await eventually(lambda: spare.running == 2)
    await asyncio.sleep(0.3)
    assert (client.queued("chat"), client.queued("spare")) == (3, 0)
    chat.gate.set()
    await eventually(lambda: len(chat.bodies) == 4)
    spare.gate.set()
    assert await answers == ["chat", "spare", "spare", "chat", "chat", "chat"]
    assert asked(chat) == [*"adef"]
    assert await metric(client, "fallbacks_total") == 2


async def test_a_waiting_request_spills_when_room_comes_later(scene):
    client, chat, spare = scene
    answers = await in_turn(*scene, *(ask(client, each) for each in "abcde"))
    spare.gate.set()
    await eventually(lambda: len(spare.bodies) == 4)
    chat.gate.set()
    assert await answers == ["chat", *["spare"] * 4]


async def test_one_that_the_fallback_may_not_or_cannot_take_stays(scene):
    client, chat, spare = scene
    requests = ask(client, "a"), ask(client, "b " * 400), ask(client, "c", "chat-alone"), ask(client, "d")
    answers = await in_turn(*scene, *requests)
    await eventually(lambda: spare.running and "/tokenize" in spare.paths and client.queued("chat") == 2)
    chat.gate.set()
    spare.gate.set()
    assert await answers == ["chat", "chat", "chat", "spare"]


async def test_the_returning_keep_their_order(scene):
    client, chat, spare = scene
    answers = await in_turn(*scene, ask(client, "a"), *(ask(client, f"{each} " * 400) for each in "bcd"))
    await eventually(lambda: spare.paths.count("/tokenize") == 3 == client.queued("chat"))
    chat.gate.set()
    assert (await answers, asked(chat)) == (["chat"] * 4, [*"abcd"])
