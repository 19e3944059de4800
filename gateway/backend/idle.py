"""Idle connections to one backend.

Each holds one of llama-server's threads, and it closes them after five seconds. A POST that met that moment
could not be told from a crash, so they are few, and are closed here long before.
"""

import asyncio
import time
from collections import deque

IDLE_SECONDS = 1.0


class _Idle(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport, self.expires = transport, time.monotonic() + IDLE_SECONDS

    def data_received(self, data: bytes) -> None:
        self.transport.abort()  # whatever this is, it answers no request


class IdleConnections:
    def __init__(self) -> None:
        self._idle: deque[_Idle] = deque()  # oldest first
        self._sweeping = False

    def keep(self, transport: asyncio.Transport, most: int) -> None:
        idle = _Idle(transport)
        transport.set_protocol(idle)
        self._idle.append(idle)
        if len(self._idle) > most:
            self.make_room()
        if not self._sweeping:
            self._sweep()

    def take(self) -> asyncio.Transport | None:
        while self._idle:
            idle = self._idle.pop()
            # The sweep comes late if this process was suspended.
            if idle.expires > time.monotonic() and not idle.transport.is_closing():
                return idle.transport
            idle.transport.abort()
        return None

    def make_room(self) -> None:
        """Closes the oldest, so that a new connection does not wait for a thread that an idle one holds."""
        if self._idle:
            self._idle.popleft().transport.abort()

    def _sweep(self) -> None:
        now = time.monotonic()
        while self._idle and self._idle[0].expires <= now:
            self.make_room()
        self._sweeping = bool(self._idle)
        if self._idle:
            asyncio.get_running_loop().call_later(self._idle[0].expires - now + 0.01, self._sweep)
