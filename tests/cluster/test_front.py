"""How a front meets faults, over scripted nodes. tests/cluster has real ones."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from gateway.app import Gateway
from gateway.cluster import polling
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.status import State
from gateway.fleet.demand import Demand
from tests.support.cluster import SECRET, front_config

pytestmark = pytest.mark.timeout(60)


class ScriptedNode:
    def __init__(self):
        model = {"name": "chat", "kind": "chat", "loaded": True, "slots": 2, "replicas": [{"id": "chat/0"}]}
        model["replicas"][0]["state"] = "ready"
        self.status = {"role": "node", "ready": True, "draining": False, "models": [model]}
        self.outcome = None  # an error code, "cut", or an event to wait for
        self.posts = []

    async def handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {SECRET}":
            return web.Response(status=401)
        if request.path == "/status":
            return web.json_response(self.status)
        self.posts.append(request.path)
        if isinstance(self.outcome, Code):
            error = {"code": self.outcome, "message": "scripted"}
            return web.json_response({"error": error}, status=self.outcome.status)
        if self.outcome == "cut":
            request.transport.abort()
        elif self.outcome:
            await self.outcome.wait()
        return web.json_response({"tokens": [1]})


@pytest.fixture
async def nodes(aiohttp_server):
    scripted = [ScriptedNode() for _ in range(3)]
    for node in scripted:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", node.handle)
        node.server = await aiohttp_server(app)
        node.url = f"http://127.0.0.1:{node.server.port}"
    return scripted


@pytest.fixture
async def front_over(aiohttp_client, monkeypatch):
    monkeypatch.setattr(polling, "POLL_SECONDS", 0.01)
    async with contextlib.AsyncExitStack() as running:

        async def start(nodes, **config):
            front = Gateway(settings_for(nodes, **config))
            await running.enter_async_context(front.running())
            front.client = await aiohttp_client(front.application())
            return front

        yield start


def settings_for(nodes, **config):
    return Settings.model_validate(front_config((node.url for node in nodes), **config))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def until_states(front, *expected):
    await until(lambda: sorted(node.state for node in front.fleet.status().nodes) == sorted(expected))


async def outcome(front, model="chat"):
    body = {"model": model, "content": "a"}
    return (
        (await (await front.client.post("/tokenize", json=body)).json()).get("error", {}).get("reason", "ok")
    )


@pytest.mark.parametrize(
    ("fault", "code", "tried"),
    [
        ("cut", "backend_failed", 2),
        (Code.BACKEND_FAILED, "backend_failed", 2),
        (Code.REQUEST_QUARANTINED, "request_quarantined", 1),
        (Code.QUEUE_FULL, "queue_full", 3),
    ],
)
async def test_how_many_nodes_a_request_crosses(front_over, nodes, fault, code, tried):
    for node in nodes:
        node.outcome = fault
    front = await front_over(nodes)
    await until_states(front, *[State.READY] * 3)
    assert await outcome(front) == code
    assert sorted(len(node.posts) for node in nodes) == [0] * (3 - tried) + [1] * tried


async def test_only_a_ready_node_gets_requests(front_over, nodes):
    nodes[0].status["ready"], nodes[1].status["draining"] = False, True
    front = await front_over(nodes)
    assert {await outcome(front) for _ in range(12)} == {"ok"}
    assert [len(node.posts) for node in nodes] == [0, 0, 12]
    assert front.fleet.status().models[0].slots == 2


async def test_a_node_where_the_model_does_not_load_comes_last(front_over, nodes):
    for node, error in zip(nodes, ("no memory", None, "no memory"), strict=True):
        node.status["models"] = [{"name": "chat", "error": error}]
    front = await front_over(nodes)
    await until_states(front, *[State.READY] * 3)
    assert await outcome(front) == "ok"
    assert nodes[1].posts


async def test_the_load_of_other_fronts_counts_and_our_own_counts_once(front_over, nodes):
    nodes[0].status["models"][0]["busy"] = 2
    front = await front_over(nodes[:2])
    await until_states(front, State.READY, State.READY)
    held = await front.fleet.lease("chat", Demand(0))
    nodes[1].status["models"][0]["busy"] = 1
    await until(lambda: front.fleet.status().models[0].busy == 3)
    for _ in range(20):
        lease = await front.fleet.lease("chat", Demand(0))
        lease.release()
        assert lease.backend.endpoint.address == held.backend.endpoint.address == nodes[1].url


async def test_requests_wait_for_a_node_in_a_bounded_queue(front_over, nodes):
    nodes[0].status["ready"] = False
    front = await front_over(nodes[:1], limits={"queue": 2})
    await until(lambda: front.fleet.status().models)
    waiting = [asyncio.create_task(outcome(front)) for _ in range(2)]
    await until(lambda: front.fleet.status().models[0].queued == 2)
    assert await outcome(front) == "queue_full"
    assert not front.fleet.status().ready
    nodes[0].status["ready"] = True
    assert await asyncio.gather(*waiting) == ["ok", "ok"]
    assert front.fleet.status().models[0].queued == 0


@pytest.mark.parametrize(
    ("status", "secret", "advice"),
    [
        ({}, "another", "cluster_secret"),
        ({"role": "front"}, SECRET, "not that of a llama-gateway node"),
        ({"models": [{"name": "chat", "slots": "many"}]}, SECRET, "not that of a llama-gateway node"),
    ],
)
async def test_a_node_that_cannot_be_used_is_explained(front_over, nodes, status, secret, advice):
    nodes[0].status |= status
    front = await front_over(nodes[:1], cluster_secret=secret, timeouts={"queue": 0.05})
    await until_states(front, State.FAILED)
    assert advice in front.journal.recent()[0]["message"]
    assert await outcome(front) == "model_unavailable"


async def test_a_node_taken_off_the_list_finishes_its_requests(front_over, nodes):
    nodes[0].outcome = asyncio.Event()
    front = await front_over(nodes[:1])
    running = asyncio.create_task(outcome(front))
    await until(lambda: nodes[0].posts)
    front.fleet.configure(settings_for(nodes[1:2]))
    await until_states(front, State.DRAINING, State.READY)
    assert await outcome(front) == "ok"
    nodes[0].outcome.set()
    assert await running == "ok"
    await until_states(front, State.READY)


async def test_a_model_outlives_its_last_node_for_as_long_as_a_request_would_wait(front_over, nodes):
    nodes[1].status["models"] = []
    front = await front_over(nodes[:2])
    await until_states(front, State.READY, State.READY)
    front.fleet.configure(settings_for(nodes[1:2]))
    await until_states(front, State.READY)
    waiting = asyncio.create_task(outcome(front))
    await until(lambda: front.fleet.status().models[0].queued)
    front.fleet.configure(settings_for(nodes[1:]))
    assert await waiting == "ok"
    front.fleet.configure(settings_for(nodes[1:2], timeouts={"queue": 0.01}))
    await until(lambda: not front.fleet.status().models)
    assert await outcome(front) == "model_not_found"


async def test_models_and_aliases_follow_a_reload_of_the_node(front_over, nodes):
    front = await front_over(nodes[:1])
    assert await outcome(front, "nick") == "model_not_found"
    nodes[0].status["models"] = [{"name": "other", "aliases": ["nick"]}]
    await until(lambda: [model.name for model in front.fleet.status().models] == ["other"])
    assert [await outcome(front, name) for name in ("Nick:latest", "chat")] == ["ok", "model_not_found"]


async def test_a_lost_node_is_counted_once_and_one_that_drained_is_not(front_over, nodes):
    nodes[1].status["draining"] = True
    front = await front_over(nodes)
    await until_states(front, State.READY, State.DRAINING, State.READY)
    await nodes[0].server.close()
    await nodes[1].server.close()
    await until_states(front, State.FAILED, State.STOPPED, State.READY)
    lost = {"model": "chat", "reason": "lost"}
    assert front.metrics.registry.get_sample_value("llama_gateway_backend_restarts_total", lost) == 1
    assert [nodes[0].url in event["message"] for event in front.journal.recent()] == [True]
    assert [replica.id for replica in front.fleet.status().models[0].replicas] == [f"{nodes[2].url}/chat/0"]


async def test_a_pull_goes_to_every_node_and_fails_if_one_does(front_over, nodes):
    nodes[0].outcome = Code.MODEL_NOT_FOUND
    front, steps = await front_over(nodes), []
    await front.fleet.pull("chat", steps.append)
    assert [node.posts for node in nodes] == [["/api/pull"]] * 3
    assert [(step.done, step.total) for step in steps] == [(1, 3), (2, 3), (3, 3)]
    nodes[1].outcome = Code.FORBIDDEN
    with pytest.raises(GatewayError) as raised:
        await front.fleet.pull("chat", steps.append)
    assert raised.value.code is Code.FORBIDDEN


async def test_a_model_that_is_due_to_be_unloaded_is_not_said_to_stay(front_over, nodes):
    nodes[0].status["models"][0]["expires_in"] = 0
    front = await front_over(nodes[:1])
    await until_states(front, State.READY)
    assert front.fleet.status().models[0].expires_in == 0


async def test_a_name_wins_over_another_nodes_alias(front_over, nodes):
    nodes[0].status["models"] = [{"name": "other", "aliases": ["chat"]}, *nodes[0].status["models"]]
    front = await front_over(nodes[:1])
    await until_states(front, State.READY)
    assert (await (await front.client.get("/v1/models/chat")).json())["id"] == "chat"
