"""A failure of the gateway or of a backend is never called the request's fault, nor remembered as one."""

import asyncio
import contextlib
import signal

import aiohttp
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
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * ("gateway.checks.sandbox.worker" in child.cmdline())
    return found


def signal_workers(others, number):
    """Those that the test's own gateway has started."""
    for worker in set(workers()) - set(others):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.send_signal(number)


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
            signal_workers(others, signal.SIGKILL)
            if not again:
                return
            await asyncio.sleep(0.002)

    async with fronted(backend) as client:
        response = await client.post(PATH, json=chat(stream=True, **constraint))
        signal_workers(others, signal.SIGSTOP)  # so that the check is under way when it dies
        go.set()
        await eventually(lambda: not backend.running)
        await asyncio.sleep(0.1)
        killer = asyncio.create_task(kill_workers())
        last = (await response.text()).strip().split("\n")[-1]
        killer.cancel()
    assert ("model_unavailable" if again else "[DONE]" if said == "1" else "output_violates_schema") in last


async def test_checks_that_wait_for_the_sandbox_are_bounded(fronted):
    others, statuses = set(workers()), []
    async with (
        fronted(Scripted()) as client,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as many,
    ):

        async def check(number):
            async with many.post(
                client.make_url("/grammar"), json={"json_schema": {"const": number}}
            ) as response:
                statuses.append(response.status)

        def refused():
            signal_workers(others, signal.SIGSTOP)
            return 429 in statuses

        checks = asyncio.gather(*map(check, range(400)))
        await eventually(refused)
        signal_workers(others, signal.SIGCONT)
        await checks
    assert set(statuses) == {200, 429} and statuses.count(200) >= 256


async def test_props_is_served_while_a_request_is_under_suspicion(fronted):
    async with fronted(Scripted([CUT])) as client:
        assert (await (await client.post(PATH, json=chat())).json())["error"]["code"] == "backend_failed"
        assert (await (await client.get("/props")).json())["total_slots"] == 2
