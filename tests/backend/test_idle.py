"""Which connections to a backend are used again."""

import asyncio

import pytest

from gateway.backend import idle
from gateway.backend.http import Endpoint
from tests.support.scripted import eventually

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


class Server:
    """Gives every request the same bytes, and never closes by itself."""

    def __init__(self):
        self.response, self.opened, self.open = OK, 0, set()

    async def serve(self, reader, writer):
        self.opened += 1
        self.open.add(writer)
        while await reader.read(65536):
            writer.write(self.response)
        self.open.discard(writer)
        writer.close()

    async def ask(self, most=2):
        exchange = await self.endpoint.send("POST", "/", b"{}", keep_idle=most)
        await exchange.done
        exchange.close()
        exchange.check()
        return exchange.body


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 600)
    server = Server()
    listener = await asyncio.start_server(server.serve, "127.0.0.1", 0)
    server.endpoint = Endpoint(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
    yield server
    listener.close()


async def test_requests_that_follow_each_other_share_a_connection(server):
    assert [await server.ask() for _ in range(3)] == [b"{}"] * 3
    assert server.opened == 1


@pytest.mark.parametrize(
    "response",
    [
        OK.replace(b"\r\n", b"\r\nConnection: close\r\n", 1),
        OK.replace(b"\r\n", b"\r\nContent-Type: text/event-stream\r\n", 1),
        OK.replace(b"200 OK", b"400 Bad Request"),
        OK.replace(b"1.1", b"1.0"),
        OK + OK,
        OK + b"HTTP/1.1 2",
        OK + b"noise",
    ],
    ids=["told to close", "stream", "error", "HTTP/1.0", "two responses", "one and a half", "noise"],
)
async def test_a_connection_in_any_doubt_is_closed(server, response):
    server.response = response
    exchange = await server.endpoint.send("POST", "/", b"{}", keep_idle=2)
    await exchange.done
    await eventually(lambda: not server.open)
    assert server.opened == 1


@pytest.mark.parametrize("event", [lambda writer: writer.write_eof(), lambda writer: writer.write(OK)])
async def test_a_connection_that_closes_or_speaks_while_idle_is_replaced(server, event):
    await server.ask()
    event(*server.open)
    await eventually(lambda: not server.open)
    assert (await server.ask(), server.opened) == (b"{}", 2)


async def test_idle_connections_are_few_and_make_way_for_new_ones(server):
    await asyncio.gather(*(server.ask() for _ in range(6)))
    await eventually(lambda: len(server.open) == 2)
    await server.ask(most=0)
    await eventually(lambda: len(server.open) == 1)
    assert server.opened == 7


async def test_an_idle_connection_expires(server, monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.01)
    for opened in (1, 2):
        await server.ask()
        await eventually(lambda: not server.open)
        assert server.opened == opened
