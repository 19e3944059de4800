"""Request bodies in flight. They share a budget, and those of one key take turns on the event loop."""

import asyncio
import gc
import io
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.share import FairShare
from gateway.wire.json import LONG_SECONDS, SMALL, weigh

READ_BUFFER = 64 * 1024  # aiohttp reads ahead, and inflates, twice this much for a body that waits
WAITERS = 256
LARGE = 2**20  # smaller bodies do not wait for the turn of larger ones
# Parsing cannot pause. The delay that it adds to other requests grows with the square of a body's size,
# and so does the rest that follows it, which is a second for this many bytes.
REST_BYTES = 12 * 2**20
# For a body that outgrows its room. Refused at once, it could be sent and inflated again without pause.
GRACE_SECONDS = 1
COLLECT_BYTES = 16 * 2**20


class BodyBudget:
    """The memory budget that all request bodies in flight share."""

    def __init__(self, settings: Settings) -> None:
        self.share = FairShare(settings.limits.bodies)
        self._turns: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()
        self.released = 0  # bytes since the last collection

    def turn_of(self, key: str, size: int) -> asyncio.Lock:
        return self._turns.setdefault((key, size > LARGE), asyncio.Lock())

    def collect(self) -> None:
        """An error's traceback can hold a body in a cycle, and the collector counts objects, not bytes."""
        if self.released > COLLECT_BYTES:
            self.released = 0
            gc.collect()


class Upload:
    """Reads one large body, and holds its part of the budget until `release`.

    It queues for room only while it holds none, so that no two can wait for each other for long.
    """

    def __init__(self, bodies: BodyBudget, request: web.Request, key: str, settings: Settings) -> None:
        self._bodies, self._request, self._key, self._settings = bodies, request, key, settings
        self._held = 0

    async def read(self) -> bytes:
        limit, content = self._settings.limits.body, self._request.content
        announced, body = self._request.content_length or 0, io.BytesIO()  # which needs no copy at the end
        while (expected := max(body.tell(), announced)) <= limit:
            await self.hold(expected, min(GRACE_SECONDS, self._settings.timeouts.queue))
            if content.at_eof():
                return body.getvalue()
            if body.tell() > READ_BUFFER:
                await asyncio.sleep(0)  # a compressed body never has to wait for the network
            body.write(await self._next_chunk())
        raise GatewayError(Code.REQUEST_TOO_LARGE, f"the body is larger than {limit} bytes (`limits.body`)")

    @asynccontextmanager
    async def turn(self, raw: bytes) -> AsyncIterator[None]:
        """For decoding. It lasts until the caller next waits."""
        turn, loop = self._bodies.turn_of(self._key, len(raw)), asyncio.get_running_loop()

        def end_turn(began: float, weight: int) -> None:
            """The caller's work on the body is part of the turn, and others then get at least as long."""
            if (seconds := max(time.monotonic() - began, (weight / REST_BYTES) ** 2)) > LONG_SECONDS:
                loop.call_later(seconds, turn.release)
            else:
                turn.release()

        await turn.acquire()
        try:
            await self.hold(await weigh(raw))
            yield
        finally:
            loop.call_soon(end_turn, time.monotonic(), self._held)

    def release(self) -> None:
        self._bodies.share.give_back(self._key, self._held)
        self._bodies.released += self._held
        self._held = 0

    async def _next_chunk(self) -> bytes:
        content = self._request.content
        try:
            if chunk := content.read_nowait():
                return chunk
            async with asyncio.timeout(self._settings.timeouts.client):
                return await content.readany()
        except (web.RequestPayloadError, HttpProcessingError, TimeoutError):
            raise invalid("the body did not arrive whole, or its encoding is broken") from None

    async def hold(self, amount: int, grace: float = 0) -> None:
        share = self._bodies.share
        if amount <= max(self._held, SMALL):
            return
        if self._held:
            if not (taken := share.try_take(self._key, amount, self._held)):
                await asyncio.sleep(grace)
                taken = share.try_take(self._key, amount, self._held)
        else:
            taken = await share.take_within(self._key, amount, WAITERS, self._settings.timeouts.queue)
        if not taken:
            message = "too many large bodies are in flight (`limits.bodies`); send the request again"
            raise GatewayError(Code.QUEUE_FULL, message, retry_after=1)
        self._held = amount
        self._bodies.collect()


def discard_rest(request: web.Request) -> None:
    """aiohttp reads what a handler has left of a body. It would inflate all of that without a pause."""
    if "Content-Encoding" in request.headers:
        request.protocol.close()
