"""Accepts connections while there are descriptors for them. The others wait in the kernel's backlog."""

import asyncio
import errno
import socket
import ssl
import time
from collections.abc import Callable, Set

from aiohttp import web

BACKLOG = 4096
PAUSE_SECONDS = 0.02
IDLE_SECONDS = 1  # how long a connection may be without a request while others wait to be accepted


class Listener:
    def __init__(
        self, server: web.Server, most: int, serving: Set[object], tls: Callable[[], ssl.SSLContext | None]
    ) -> None:
        self._server, self._most, self._serving, self._tls = server, most, serving, tls
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []
        self._opening: dict[asyncio.Task[None], float] = {}  # and since when: a handshake may never end
        self._room = 0  # at least; it is counted again when it has run out
        self._idle_since: dict[web.RequestHandler, float] = {}

    async def start(self, host: str, port: int) -> int:
        """Returns the port."""
        found = await self._loop.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        for family, address in dict.fromkeys((each[0], each[4]) for each in found):
            try:
                self._sockets.append(socket.create_server(address, family=family, backlog=BACKLOG))
            except OSError as error:  # `localhost` names ::1 too where IPv6 is off
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                failure = error
        if not self._sockets:
            raise failure
        self._resume()
        return int(self._sockets[0].getsockname()[1])

    def close(self) -> None:
        while self._sockets:
            listening = self._sockets.pop()
            self._loop.remove_reader(listening.fileno())
            listening.close()

    def _accept(self, listening: socket.socket) -> None:
        self._room = self._room or max(self._most - len(self._server.connections) - len(self._opening), 0)
        if not self._room:
            self._pause()
            return
        try:
            connection, _ = listening.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # the host has run out
            self._pause()
            return
        self._room -= 1
        task = self._loop.create_task(self._open(connection))
        self._opening[task] = time.monotonic()
        task.add_done_callback(self._opening.pop)

    async def _open(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._server, connection, ssl=self._tls())
        except OSError:
            connection.close()

    def _pause(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening.fileno())
        self._loop.call_later(PAUSE_SECONDS, self._resume)
        now, before = time.monotonic(), self._idle_since
        idle = (each for each in self._server.connections if each not in self._serving)
        self._idle_since = {each: before.get(each, now) for each in idle}
        for each, since in self._idle_since.items():
            if now - since > IDLE_SECONDS and each.transport:
                each.transport.abort()
        for task, since in self._opening.items():
            if now - since > IDLE_SECONDS:
                task.cancel()

    def _resume(self) -> None:
        for listening in self._sockets:
            listening.setblocking(False)
            self._loop.add_reader(listening.fileno(), self._accept, listening)
