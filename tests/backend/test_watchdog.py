"""What counts as a stall, and what does not."""

import asyncio
import json
import os
import time
from types import SimpleNamespace

import pytest

from gateway.backend.backend import Backend
from gateway.backend.http import Endpoint, Stalled
from gateway.backend.pace import MARGIN, Pace, Work
from gateway.backend.process import ProcessMeter
from gateway.backend.silence import SilenceBudget
from gateway.backend.slots import read_slots
from gateway.backend.watchdog import Watchdog
from gateway.core.capabilities import Capabilities
from tests.support.answers import chat
from tests.support.scripted import CUT, Scripted, eventually, text, whole

ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


class Unasked(Backend):
    """Its /slots is left alone."""

    def __init__(self):
        super().__init__(None, Capabilities(0, 0))

    def last_worked(self, patience):
        return 0


@pytest.fixture
async def deaf():
    """A server that notices no hang-up, and sends what the test writes."""
    readers, writers = [], []

    def accept(reader, writer):
        readers.append(reader)
        writers.append(writer)

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        endpoint = Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield SimpleNamespace(endpoint=endpoint, readers=readers, writers=writers)
        for writer in writers:
            writer.close()


async def watched(endpoint, stall):
    await Watchdog(await endpoint.send("GET", "/"), Unasked(), stall, float).wait()


async def probed(endpoint, stall):
    await endpoint.fetch("GET", "/", seconds=stall)


@pytest.mark.parametrize("ask", [watched, probed])
async def test_silence_is_a_stall(deaf, ask):
    with pytest.raises(Stalled):
        await ask(deaf.endpoint, 0.4)


@pytest.mark.parametrize("ask", [watched, probed])
async def test_a_suspended_gateway_blames_no_backend(deaf, ask):
    asking = asyncio.create_task(ask(deaf.endpoint, 2))
    await asyncio.sleep(0.6)
    time.sleep(2)  # which stops the event loop
    await asyncio.sleep(0.05)
    assert not asking.done()
    deaf.writers[0].write(ANSWER)
    await asking


async def test_an_abandoned_request_lasts_as_long_as_its_backend_works(deaf):
    looks, busy = asyncio.Semaphore(0), [True]

    def last_worked(patience):
        looks.release()
        return time.monotonic() if busy else 0

    backend, exchange = Unasked(), await deaf.endpoint.send("GET", "/")
    backend.last_worked = last_worked
    waiting = asyncio.create_task(Watchdog(exchange, backend, 0.4, float).wait())
    async with asyncio.timeout(30):
        await looks.acquire()
        waiting.cancel()
        for _ in range(8):  # twice the stall
            await looks.acquire()
        assert not exchange.done.done()
        busy.clear()
        await exchange.done


async def test_an_abandoned_stream_is_closed_before_its_first_event(deaf):
    exchange = await deaf.endpoint.send("GET", "/", on_events=print)
    waiting = asyncio.create_task(Watchdog(exchange, Unasked(), 600, float).wait())
    await eventually(lambda: deaf.writers)
    deaf.writers[0].write(HEAD)
    await eventually(lambda: exchange.status)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert exchange.done.done()


async def test_a_slot_that_took_another_task_is_a_sign_of_work(aiohttp_server):
    server = Scripted()
    backend = Backend(Endpoint(str((await aiohttp_server(server.app)).make_url(""))), Capabilities(0, 0))
    for _ in range(2):
        await backend.wind_down(30)
    assert not backend.last_worked(30)
    server.task += 1
    await backend.wind_down(30)
    assert backend.last_worked(30)
    await backend.wind_down(30)


async def test_a_backend_that_streams_is_not_hung_although_it_leaves_slots_unanswered(deaf):
    backend, exchange = Backend(deaf.endpoint, Capabilities(0, 0)), await deaf.endpoint.send("GET", "/")
    streaming = asyncio.create_task(Watchdog(exchange, backend, 0.4, time.monotonic).wait())
    winding = asyncio.create_task(backend.wind_down(0.4))
    await eventually(lambda: len(deaf.writers) > 3)  # the stream, and three looks
    assert not winding.done()
    exchange.close()
    await streaming
    assert isinstance(await winding, Stalled)


@pytest.fixture
async def blocked(aiohttp_server):
    """A backend that answers /health, and whose main loop is taken up by a call, as by a save."""
    server = Scripted()
    server.gates["/slots"] = asyncio.Event()
    backend = Backend(Endpoint(str((await aiohttp_server(server.app)).make_url(""))), Capabilities(4096, 1))

    async def call(*work):
        await Watchdog(await backend.endpoint.send("GET", "/slots"), backend, 0.6, float, *work).wait()

    yield SimpleNamespace(server=server, silence=backend.silence, call=call)
    server.gates["/slots"].set()


async def test_a_save_lasts_as_long_as_its_process_writes(blocked, tmp_path):
    blocked.silence.meter = ProcessMeter(os.getpid())
    saving = asyncio.create_task(blocked.call())
    for _ in range(30):  # twice the stall and more
        (tmp_path / "state").write_bytes(bytes(2**20))
        await asyncio.sleep(0.05)
    assert not saving.done()
    with pytest.raises(Stalled):
        await saving


async def test_work_excuses_a_silence_only_while_health_answers(blocked):
    blocked.silence.pace = Pace(seconds=10)
    reading = asyncio.create_task(blocked.call(lambda: Work(2000)))
    await eventually(lambda: blocked.server.paths.count("/health") > 16)  # twice the stall
    assert not reading.done()
    blocked.server.gates["/health"] = blocked.server.gates["/slots"]
    with pytest.raises(Stalled):
        await reading


def excuse(pace, work, slots=()):
    """The seconds beyond a stall of 60."""
    silence = SilenceBudget()
    silence.pace, silence.in_hand = pace, {lambda: work: 0}
    silence.saw(read_slots(json.dumps(slots)))
    return silence.excused_from(0, 131072, 60)


def test_only_work_that_is_long_for_this_backend_delays_the_verdict():
    gpu, cpu = Pace(1 / 3000, width=4096), Pace(1 / 30, width=2048)
    assert excuse(gpu, Work(100_000)) == excuse(gpu, Work(100, images=1)) == excuse(cpu, Work(100)) == 0
    assert 2048 / 30 < excuse(cpu, Work(2100)) < excuse(cpu, Work(30_000))
    assert excuse(cpu, Work(100, images=1)) > 60
    assert excuse(Pace(1 / 30, width=2048, batch=64), Work(2100)) == 0


def test_the_batch_of_another_client_counts_where_slots_show_it():
    slot = {"is_processing": True, "n_prompt_tokens": 2548, "n_prompt_tokens_cache": 500}
    pace = Pace(1 / 30)
    assert excuse(pace, Work(), [slot | {"n_prompt_tokens_processed": 0}]) == excuse(pace, Work(2048)) > 0
    assert excuse(pace, Work(), [slot | {"n_prompt_tokens_processed": 2048}]) == 0


def test_a_pace_follows_the_prompts_that_are_long_enough_to_tell():
    pace = Pace(1)
    pace.learn(3, 30)
    pace.learn(100, 1)
    assert pace.seconds == 1 / MARGIN
    pace.learn(100, 200)
    assert pace.seconds == 2


async def test_a_server_that_was_replaced_between_requests_is_learned_again(fronted, monkeypatch):
    monkeypatch.setattr("gateway.node.instances.RECHECK_SECONDS", 0.05, raising=False)
    server = Scripted()
    async with fronted(server, {"preload": True}) as client:

        async def context():
            return (await (await client.get("/status")).json())["models"][0]["context"]

        await eventually(lambda: server.paths.count("/props") > 2)
        assert (await context(), client.gateway.journal.recent()) == (4096, [])
        server.n_ctx = 512
        async with asyncio.timeout(30):
            while await context() != 512:
                await asyncio.sleep(0.05)


async def test_the_text_of_a_continued_answer_is_work_in_hand(fronted, monkeypatch):
    monkeypatch.setattr(Pace, "allowed", lambda self, work, context: 600 * (work.tokens > 1000))
    server = Scripted([*text("word " * 1000), CUT], [go := asyncio.Event(), *whole("more")])
    async with fronted(server, timeouts={"stall": 0.6}) as client:
        response = await client.post("/v1/chat/completions", json=chat(stream=True))
        await eventually(lambda: server.paths.count("/health") > 16 or len(server.bodies) > 2)
        go.set()
        assert ("more" in await response.text(), len(server.bodies)) == (True, 2)
