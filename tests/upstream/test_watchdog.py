"""What counts as a stall, and what does not."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from gateway.core.capabilities import Capabilities
from gateway.upstream.backend import Backend
from gateway.upstream.http import Endpoint, Stalled
from gateway.upstream.watchdog import Watchdog
from tests.support.scripted import Scripted, eventually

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
