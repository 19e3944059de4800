"""A route, and one request to it as its handler sees it."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import orjson
from aiohttp import HttpVersion11, web

from gateway.accounts.access import Caller
from gateway.api.door.bodies import BodyBudget, Upload
from gateway.api.door.stream import EventStream
from gateway.config.settings import Settings
from gateway.core.errors import invalid
from gateway.core.sender import Sender
from gateway.core.types import Json
from gateway.dialects.base import Dialect, Send
from gateway.dialects.framing import OLLAMA, OPENAI, Framing
from gateway.request.stages import Reply, Request
from gateway.telemetry.observer import Observation
from gateway.wire.json import SMALL, decode_body

Handler = Callable[["Call"], Awaitable[web.StreamResponse]]
_LOOPBACK = re.compile(r"::1|(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?")
_OF_A_PROXY = re.compile(r"(?i)(x-)?forwarded|via$|x-real-ip$|x-envoy-|[\w-]*-(client|connecting)-ip$")


class Gate(Enum):
    """Who may call a route, and whether it counts against a key's limits."""

    OPEN = auto()  # needs no key
    LOOK = auto()  # needs a key, but is outside its limits and is served during a drain
    WORK = auto()
    ADMIN = auto()


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Handler
    summary: str
    api: str = "gateway"  # the label in logs and metrics
    framing: Framing = OPENAI
    gate: Gate = Gate.WORK


@dataclass(slots=True)
class Call:
    """One HTTP request as its handler sees it, with the means to read the body and to respond."""

    request: web.Request
    settings: Settings
    observation: Observation
    framing: Framing
    caller: Caller
    sender: Sender
    bodies: BodyBudget
    headers: dict[str, str] = field(default_factory=dict)  # of the response
    stream: EventStream | None = None
    upload: Upload | None = None

    @property
    def is_local(self) -> bool:
        """Whether a program on this machine, or the gateway's own page, sent it with no proxy between."""
        request = self.request
        headers, host = request.headers, request.headers.get("Host", "").lower()
        return (
            all(_LOOPBACK.fullmatch(each) for each in (request.remote or "", host))
            and request.version >= HttpVersion11  # nginx adds no header unless told to, but speaks 1.0
            and not any(_OF_A_PROXY.match(name) for name in headers)
            and headers.get("Origin", f"//{host}").lower().partition("//")[2] == host
            and headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        )

    async def read(self) -> bytes:
        """The body, whatever its Content-Type says: people use `curl -d`."""
        content, size = self.request.content, self.request.content.total_bytes
        is_small = size <= SMALL and size <= self.settings.limits.body
        if is_small and content.is_eof() and not content.exception():
            return content.read_nowait()
        self.upload = Upload(self.bodies, self.request, self.sender.key, self.settings)
        return await self.upload.read()

    async def read_json(self) -> Json:
        raw = await self.read()
        if self.upload is None or len(raw) <= SMALL:
            return await decode_body(raw)
        async with self.upload.turn(raw):
            return await decode_body(raw)

    async def hold(self, size: int) -> None:
        """Counts a body that has grown to this size against `limits.bodies`."""
        self.upload = self.upload or Upload(self.bodies, self.request, self.sender.key, self.settings)
        await self.upload.hold(size)

    def whole_number(self, name: str, default: int) -> int:
        """From the query string."""
        given = self.request.query.get(name) or str(default)
        if not re.fullmatch(r"[0-9]{1,9}", given):
            raise invalid(f"`{name}` must be a whole number", name)
        return int(given)

    def request_for(
        self, dialect: Dialect, body: Json, send: Send | None = None, payload: bytes | None = None
    ) -> Request:
        """`send` takes its events, if the client streams."""
        reply = Reply(self.headers, send, streams_calls=self.framing is not OLLAMA)
        allowed = self.caller.may_use
        return Request(dialect, body, self.sender, self.settings, allowed, self.observation, reply, payload)

    def open_stream(self) -> EventStream:
        """From here on, an error after the first event becomes the stream's last event."""
        self.stream = EventStream(self.request, self.framing, self.headers, self.settings.timeouts)
        return self.stream

    def json(self, value: Any, status: int = 200) -> web.Response:
        """`value` may be encoded already."""
        body = value if isinstance(value, bytes) else orjson.dumps(value)
        return web.Response(body=body, status=status, headers=self.headers, content_type="application/json")
