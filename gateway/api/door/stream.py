"""A streamed response. Its headers wait for the first event, so that an early failure keeps its status."""

import asyncio
from collections.abc import Mapping

from aiohttp import HttpVersion11, web

from gateway.config.settings import Timeouts
from gateway.dialects.framing import Framing
from gateway.wire.spool import Spool

HIGH_WATER = 32 * 1024
PING_SECONDS = 15


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # they leave with the first event, in one write


class EventStream:
    """Streams events to a client. `send` never waits: what is unread is buffered, so no slot is held up."""

    def __init__(
        self, request: web.Request, framing: Framing, headers: Mapping[str, str], timeouts: Timeouts
    ) -> None:
        self._request, self._framing, self._headers, self._timeouts = request, framing, headers, timeouts
        self._response = _Response()
        self._backlog = Spool()
        self._pump: asyncio.Task[None] | None = None
        self._direct: asyncio.Transport | None = None  # set while the client keeps up
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(timeouts.headers, self._keep_alive)

    @property
    def begun(self) -> bool:
        return self._pump is not None

    def send(self, data: bytes) -> None:
        self._quiet = False
        transport = self._direct
        if transport is None or transport.is_closing():
            self._backlog.add(data)
            if self._pump is None or self._pump.done():
                self._pump = asyncio.create_task(self._catch_up())
        elif data:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
            if transport.get_write_buffer_size() > HIGH_WATER:
                self._direct = None

    async def finish(self) -> web.StreamResponse:
        """Returns once the client has it all, or has gone."""
        self._timer.cancel()
        if self._pump is None:
            self.send(b"")
        assert self._pump is not None
        await self._pump
        return self._response

    def abandon(self) -> None:
        self._timer.cancel()
        if self._pump:
            self._pump.cancel()

    async def _catch_up(self) -> None:
        request, response = self._request, self._response
        try:
            if not response.prepared:
                response.headers.update(self._headers)
                response.headers["Content-Type"] = self._framing.content_type
                response.headers["Cache-Control"] = "no-cache"
                response.headers["X-Accel-Buffering"] = "no"
                if request.version < HttpVersion11:
                    response.force_close()  # without chunks, nothing else marks the end
                await response.prepare(request)
            while self._backlog.size:
                async with asyncio.timeout(self._timeouts.client):
                    await response.write(self._backlog.take())
                    await request.writer.drain()
            request.writer.send_headers()  # if there was nothing to send them with
        except (ConnectionError, TimeoutError):
            self._backlog = Spool()
            if request.transport:
                request.transport.abort()  # which cancels the handler
        else:
            self._direct = request.transport if request.version == HttpVersion11 else None

    def _keep_alive(self) -> None:
        """An ingress drops a connection that says nothing."""
        if self._quiet:
            self.send(self._framing.ping or b"")
        self._quiet = True
        seconds = min(PING_SECONDS, self._timeouts.headers)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._keep_alive)
