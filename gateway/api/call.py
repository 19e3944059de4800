"""A route, and one request to it as its handler sees it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.api.access import Caller
from gateway.api.stream import EventStream
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.sender import Sender
from gateway.core.types import Json
from gateway.dialects.base import Dialect
from gateway.dialects.framing import OPENAI, Framing
from gateway.pipeline.job import Job
from gateway.pipeline.request import Request
from gateway.telemetry.observer import Observation
from gateway.wire.json import decode_body


class Gate(Enum):
    OPEN = auto()  # needs no key
    LOOK = auto()  # needs a key, but is outside its limits and is served during a drain
    WORK = auto()
    ADMIN = auto()


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Callable[["Call"], Awaitable[web.StreamResponse]]
    summary: str
    api: str = "gateway"  # the label in logs and metrics
    framing: Framing = OPENAI
    gate: Gate = Gate.WORK


@dataclass(slots=True)
class Call:
    request: web.Request
    settings: Settings
    observation: Observation
    framing: Framing
    caller: Caller
    sender: Sender
    headers: dict[str, str] = field(default_factory=dict)  # of the response
    stream: EventStream | None = None

    async def read(self) -> bytes:
        """The body, whatever its Content-Type says: people use `curl -d`."""
        limit, content = self.settings.limits.body, self.request.content
        size = 0
        chunks: list[bytes] = []
        try:
            while max(size, self.request.content_length or 0) <= limit:
                if content.at_eof():
                    return b"".join(chunks)
                if not (chunk := content.read_nowait()):
                    async with asyncio.timeout(self.settings.timeouts.client):
                        chunk = await content.readany()
                chunks.append(chunk)
                size += len(chunk)
        except (web.RequestPayloadError, HttpProcessingError, TimeoutError):
            self.headers["Connection"] = "close"  # aiohttp drops it, and the client must know
            raise invalid("the body did not arrive whole, or its encoding is broken") from None
        raise GatewayError(Code.REQUEST_TOO_LARGE, f"the body is larger than {limit} bytes (`limits.body`)")

    async def read_json(self) -> Json:
        return await decode_body(await self.read())

    def job(self, dialect: Dialect, body: Json, payload: bytes | None = None) -> Job:
        request = Request(dialect, body, self.sender, payload)
        return Job(request, self.settings, self.caller.may_use, self.observation, self.headers)

    def open_stream(self) -> EventStream:
        """From here on, an error after the first event becomes the stream's last event."""
        self.stream = EventStream(self.request, self.framing, self.headers, self.settings.timeouts)
        return self.stream

    def json(self, value: Any, status: int = 200) -> web.Response:
        """`value` may be encoded already."""
        body = value if isinstance(value, bytes) else orjson.dumps(value)
        return web.Response(body=body, status=status, headers=self.headers, content_type="application/json")
