"""Faults and ages of llama.cpp that no real build shows on demand, played by the scripted backend."""

import asyncio
import itertools

import pytest

from gateway.backend.backend import rule_out_a_hang
from gateway.backend.http import AlreadyHung, Endpoint
from tests.support.answers import chat
from tests.support.scripted import HANG, Scripted, eventually, text, whole

PATH = "/v1/chat/completions"
pytestmark = pytest.mark.timeout(60)


def busy(*scripts, moving=None):
    """It answers /slots at once, with a busy slot of which only the counter `moving` changes."""
    backend, steps = Scripted(*scripts), itertools.count()

    def counters():
        counts = {"prompt": 7, "answer": 0} | {moving: next(steps)}
        backend.working = bool(backend.bodies) and not backend.restarted
        return {
            "n_prompt_tokens_processed": counts["prompt"],
            "next_token": [{"n_decoded": counts["answer"]}],
        }

    backend.counters, backend.restarted = counters, False
    return backend


def reasons(client):
    return [event["reason"] for event in reversed(client.gateway.journal.recent())]


async def test_busy_slots_that_get_no_further_are_a_stall_and_stay_out_of_service(fronted):
    backend = busy([HANG], whole("fine"))
    async with fronted(backend, timeouts={"stall": 0.4}) as client:
        asking = asyncio.create_task(client.post(PATH, json=chat()))
        await eventually(lambda: "model_unavailable" in reasons(client))
        assert (reasons(client)[0], len(backend.bodies)) == ("stall", 1)
        await asking
        backend.restarted = True
        while (response := await client.post(PATH, json=chat())).status != 200:
            await asyncio.sleep(0.05)
        assert "fine" in await response.text()


@pytest.mark.parametrize("counter", ["prompt", "answer"])
async def test_a_counter_that_moves_is_progress(fronted, counter):
    go = asyncio.Event()
    backend = busy([go, *whole("fine")], moving=counter)
    async with fronted(backend, timeouts={"stall": 1}) as client:
        asking = asyncio.create_task(client.post(PATH, json=chat()))
        await eventually(lambda: backend.paths.count("/slots") > 8)  # twice the stall
        go.set()
        assert "fine" in await (await asking).text()
        assert (reasons(client), len(backend.bodies)) == ([], 1)


async def test_a_hang_is_declared_although_its_client_has_left(fronted):
    async with fronted(busy([*text("Hello"), HANG]), timeouts={"stall": 1}) as client:
        (await client.post(PATH, json=chat(stream=True))).close()
        await eventually(lambda: "stall" in reasons(client))


async def test_a_suspect_is_not_tried_on_a_server_that_hangs_already(aiohttp_server):
    backend = busy()
    endpoint = Endpoint(str((await aiohttp_server(backend.app)).make_url("")))
    await rule_out_a_hang(endpoint, None, 5)
    backend.bodies.append("another's request")
    with pytest.raises(AlreadyHung):
        await rule_out_a_hang(endpoint, None, 0.5)


async def test_a_server_that_is_too_old_is_refused_with_the_way_out(fronted):
    backend = Scripted(whole("fine"))
    del backend.props["chat_template_caps"]
    async with fronted(backend) as client:
        error = (await (await client.post(PATH, json=chat())).json())["error"]
    assert (error["code"], backend.bodies) == ("model_unavailable", [])
    assert "too old" in error["message"] and "build 9222 or later" in error["message"]


async def test_output_that_the_server_cannot_parse_is_not_the_requests_fault(fronted):
    message = "The model produced output that does not match the expected peg-native format"
    async with fronted(Scripted((500, {"error": {"code": 500, "message": message}}))) as client:
        assert (await (await client.post(PATH, json=chat())).json())["error"]["code"] == "generation_failed"


async def test_the_tags_that_end_a_reasoning_budget_do_not_reach_the_server(fronted):
    backend = Scripted(whole("fine"))
    async with fronted(backend) as client:
        answer = await (await client.post(PATH, json=chat(reasoning_budget_end_tags=[""]))).json()
    assert (answer["error"]["param"], backend.bodies) == ("reasoning_budget_end_tags", [])
