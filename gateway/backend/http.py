"""One HTTP exchange with a backend.

Body chunks go straight to a callback: waking a task for every token would cost more than everything else
that the gateway does with it.
"""

import asyncio
import contextlib
import math
import ssl
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Self, cast
from urllib.parse import urlsplit

import httptools
from pydantic import SecretStr

from gateway.backend.idle import IdleConnections

CONNECT_SECONDS = 5
MAX_BODY = 512 * 2**20
HeaderReader = Callable[[Mapping[bytes, bytes]], None]


class TransportError(Exception):
    """The transport failed. Unlike an error status, this counts against the backend."""


class Unreachable(TransportError):
    """The connection failed before the request was sent, so the request is not to blame."""


class Stalled(TransportError):
    """The connection stands, but no answer and no other sign of work came in time."""


class AlreadyHung(Stalled, Unreachable):
    """The backend had stalled before the request was sent."""


class Exchange(asyncio.Protocol):
    """One request's response. A 200 event stream goes to `on_events`, and anything else to `body`."""

    def __init__(
        self,
        on_events: Callable[[bytes], None] | None,
        keep: Callable[[asyncio.Transport], None] | None = None,
    ) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = b""
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._received = 0
        self._complete = False
        self.streamed = False
        self.on_head: HeaderReader | None = None
        self._on_events, self._keep = on_events, keep
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | None = None
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raises what ended the exchange early, if anything did."""
        try:
            if self._failure:
                raise self._failure
        finally:
            self._failure = None  # its traceback leads back here, and holds the request

    def close(self, failure: BaseException | None = None) -> None:
        """Hangs up, which is also how llama-server is told to stop generating."""
        if not self.done.done():
            self._failure, self.body = failure, b"".join(self._chunks)
            self._chunks.clear()
            self.done.set_result(None)
        if self._transport:
            self._transport.abort()
        # The parser refers back to this object, and a cycle would wait for the collector.
        self._transport = self._parser = self._on_events = self.on_head = None

    def hang_up(self) -> None:
        """For a caller that was cancelled. A new `done` says when the backend has let go of the request.

        Until the response begins, only our half is closed: llama-server may not notice, and work on.
        """
        self.done = asyncio.get_running_loop().create_future()
        transport = self._transport
        if self.status or transport is None or transport.is_closing() or not transport.can_write_eof():
            self.close()
            return
        self._parser = self._keep = self._on_events = self.on_head = None
        self._complete = True  # at the next byte
        with contextlib.suppress(OSError):  # then `connection_lost` follows
            transport.write_eof()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed_data(data)
            if self.streamed and self._chunks and self._on_events:
                events = b"".join(self._chunks)  # what came in one read leaves in one write
                self._chunks.clear()
                self._on_events(events)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close(TransportError("the backend's answer is not HTTP"))
        except Exception as error:
            self.close(error)
        if self._complete:
            if self._keep and self._transport:
                self._keep(self._transport)
                self._transport = None
            self.close()
        elif not self.streamed:
            self._received += len(data)
            if self._received > MAX_BODY:
                self.close(TransportError("the backend's answer does not end"))

    def connection_lost(self, exc: Exception | None) -> None:
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        ends_here = self.status and not framed and exc is None
        self.close(None if ends_here else TransportError("the connection was cut"))

    def on_message_begin(self) -> None:
        if self._complete:
            self._keep = None  # a second response, which the next request would take for its own

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()
        is_stream = self.headers.get(b"content-type", b"").startswith(b"text/event-stream")
        self.streamed = self.status == 200 and is_stream and self._on_events is not None
        # llama-server closes after a stream without saying so.
        if is_stream or self.status != 200 or not self._parser.should_keep_alive():
            self._keep = None
        if self.on_head:
            self.on_head(self.headers)

    def on_message_complete(self) -> None:
        self._complete = True


class Endpoint:
    """Where a backend listens: a Unix socket, or an http or https URL."""

    def __init__(
        self,
        address: Path | str,
        headers: Mapping[str, str] | None = None,
        trust: ssl.SSLContext | None = None,
        tls_name: str | None = None,
    ) -> None:
        """An https server's certificate must satisfy `trust`, and be for `tls_name` or the URL's host."""
        self.address = address
        self._url = urlsplit(address if isinstance(address, str) else "http://localhost")
        self._tls = (trust or ssl.create_default_context()) if self._url.scheme == "https" else None
        self._tls_name = tls_name if self._tls else None
        self._peer = self._url.hostname or "", self._url.port or (443 if self._tls else 80)
        fixed = {"Host": self._url.netloc, "Content-Type": "application/json"}
        self._headers = _header_lines(fixed | dict(headers or {}))
        self._idle = IdleConnections()

    @classmethod
    def with_key(cls, url: str, key: SecretStr | None) -> Self:
        return cls(url, {"Authorization": f"Bearer {key.get_secret_value()}"} if key else None)

    async def send(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        on_events: Callable[[bytes], None] | None = None,
        headers: Mapping[str, str] | None = None,
        keep_idle: int = 0,
    ) -> Exchange:
        """Sends a request. The caller awaits the exchange's `done`, or else closes it or hangs up.

        With `keep_idle`, it may use an idle connection, and leave its own as one of that many.
        """
        exchange = Exchange(on_events, partial(self._idle.keep, most=keep_idle) if keep_idle else None)
        lines = self._headers + (_header_lines(headers) if headers else "")
        lines += "" if keep_idle else "Connection: close\r\n"
        head = f"{method} {self._url.path}{path} HTTP/1.1\r\n{lines}Content-Length: {len(body)}\r\n\r\n"
        if keep_idle and (transport := self._idle.take()):
            transport.set_protocol(exchange)
            exchange.connection_made(transport)
        else:
            self._idle.make_room()
            transport = await self._connect(exchange)
        if not exchange.done.done():
            transport.writelines((head.encode(), body))
        return exchange

    async def fetch(self, method: str, path: str, body: bytes = b"", seconds: float = math.inf) -> Exchange:
        """A whole response."""
        exchange = await self.send(method, path, body)
        try:
            await _wait_awake(exchange.done, seconds)
        finally:
            exchange.close(Stalled("it does not answer"))  # no effect on one that has ended
        exchange.check()
        return exchange

    async def _connect(self, exchange: Exchange) -> asyncio.Transport:
        loop = asyncio.get_running_loop()
        try:
            if isinstance(self.address, Path):
                transport, _ = await loop.create_unix_connection(lambda: exchange, str(self.address))
            else:
                async with asyncio.timeout(CONNECT_SECONDS):
                    transport, _ = await loop.create_connection(
                        lambda: exchange, *self._peer, ssl=self._tls, server_hostname=self._tls_name
                    )
        except OSError as error:
            exchange.close()
            raise Unreachable(f"cannot connect: {error.strerror or 'timed out'}") from None
        return transport


async def _wait_awake(done: asyncio.Future[None], seconds: float) -> None:
    """In quarters, of which one that overran does not count: the gateway was suspended."""
    quarters = 4
    while quarters and not done.done():
        began = time.monotonic()
        await asyncio.wait([done], timeout=seconds / 4)
        quarters -= time.monotonic() - began < seconds / 2


def _header_lines(headers: Mapping[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
