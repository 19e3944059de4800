"""What counts as a stall, and what does not."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from gateway.upstream.http import Endpoint, Stalled
from gateway.upstream.watchdog import Watchdog

ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
IDLE = SimpleNamespace(last_worked=lambda patience: 0)


@pytest.fixture
async def deaf():
    """A server that notices no hang-up, and answers when it is told to."""
    writers = []
    async with await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0) as server:
        endpoint = Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield SimpleNamespace(endpoint=endpoint, answer=lambda: writers[0].write(ANSWER))
        for writer in writers:
            writer.close()


async def watched(endpoint, stall):
    await Watchdog(await endpoint.send("GET", "/"), IDLE, stall, float).wait()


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
    deaf.answer()
    await asking


async def test_an_abandoned_request_lasts_as_long_as_its_backend_works(deaf):
    looks, busy = asyncio.Semaphore(0), [True]

    def last_worked(patience):
        looks.release()
        return time.monotonic() if busy else 0

    exchange = await deaf.endpoint.send("GET", "/")
    waiting = asyncio.create_task(
        Watchdog(exchange, SimpleNamespace(last_worked=last_worked), 0.4, float).wait()
    )
    async with asyncio.timeout(30):
        await looks.acquire()
        waiting.cancel()
        for _ in range(8):  # twice the stall
            await looks.acquire()
        assert not exchange.done.done()
        busy.clear()
        await exchange.done
