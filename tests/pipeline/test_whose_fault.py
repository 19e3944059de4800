"""A failure of the gateway or of a backend is never called the request's fault, nor remembered as one."""

import asyncio
import os
import signal

import psutil
import pytest

from tests.support.answers import chat
from tests.support.scripted import CUT, Scripted, eventually, text, whole

PATH = "/v1/chat/completions"
GRAMMAR = 'root ::= "yes" | "no"'
PROBED, FINE = (200, {"content": "~Qz~"}), (200, {"content": "a"})


def failure(status, message="passing trouble"):
    return status, {"error": {"code": status, "message": message}}


def workers():
    children = psutil.Process().children()
    return [
        each
        for each in children
        if each.status() != "zombie" and "gateway.preflight.worker" in each.cmdline()
    ]


async def verdict(client):
    return (
        (await (await client.post("/grammar", json={"grammar": GRAMMAR})).json()).get("error", {}).get("code")
    )


@pytest.mark.parametrize(
    "trouble",
    [
        [failure(500), FINE],
        [failure(500), failure(500)],
        [failure(500, "Failed to parse input"), failure(500, "Failed to parse input")],
        [failure(400), failure(400)],
        [failure(413), failure(413)],
        [[CUT]] * 6,
    ],
    ids=["one 500", "two", "while generating", "400 without the grammar too", "413", "cut"],
)
async def test_trouble_during_a_probe_is_no_verdict_on_the_grammar(fronted, trouble):
    backend = Scripted(*(PROBED if step is FINE else step for step in trouble), PROBED)
    async with fronted(backend) as client:
        assert await verdict(client) != "invalid_grammar"
        backend.scripts = [PROBED]
        assert await verdict(client) is None


async def test_a_backends_refusal_of_a_grammar_is_remembered(fronted):
    backend = Scripted(failure(400, "Failed to parse grammar"), FINE)
    async with fronted(backend) as client:
        assert [await verdict(client) for _ in range(2)] == ["invalid_grammar"] * 2
    assert len(backend.bodies) == 2


@pytest.mark.parametrize("again", [False, True], ids=["once", "again and again"])
@pytest.mark.parametrize(
    ("constraint", "said"), [({"json_schema": {"type": "integer"}}, "1"), ({"grammar": GRAMMAR}, "maybe")]
)
async def test_a_killed_worker_neither_fails_nor_passes_an_answer(fronted, constraint, said, again):
    go, others = asyncio.Event(), workers()
    backend = Scripted(*[PROBED] * ("grammar" in constraint), [*text(said), go, *whole()[1:]])

    async def kill_workers():
        while True:
            for worker in set(workers()) - set(others):
                os.kill(worker.pid, signal.SIGKILL)
            if not again:
                return
            await asyncio.sleep(0.002)

    async with fronted(backend) as client:
        response = await client.post(PATH, json=chat(stream=True, **constraint))
        for worker in set(workers()) - set(others):
            worker.suspend()  # so that the check is under way when it dies
        go.set()
        await eventually(lambda: not backend.running)
        await asyncio.sleep(0.1)
        killer = asyncio.create_task(kill_workers())
        last = (await response.text()).strip().split("\n")[-1]
        killer.cancel()
    assert ("model_unavailable" if again else "[DONE]" if said == "1" else "output_violates_schema") in last


async def test_checks_that_wait_for_the_sandbox_are_bounded(fronted):
    others = workers()
    async with fronted(Scripted()) as client:
        client.session.connector._limit = 0

        async def check(number):
            return (await client.post("/grammar", json={"json_schema": {"const": number}})).status

        await asyncio.gather(*map(check, range(-8, 0)))
        for worker in (stopped := set(workers()) - set(others)):
            worker.suspend()
        checks = [asyncio.create_task(check(number)) for number in range(400)]
        first = await next(asyncio.as_completed(checks))
        for worker in stopped & set(workers()):
            worker.resume()
        assert (first, set(await asyncio.gather(*checks))) == (429, {200, 429})


async def test_props_is_served_while_a_request_is_under_suspicion(fronted):
    async with fronted(Scripted([CUT])) as client:
        assert (await (await client.post(PATH, json=chat())).json())["error"]["code"] == "backend_failed"
        assert (await (await client.get("/props")).json())["total_slots"] == 2
