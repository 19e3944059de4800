"""Sends a request's calls to one leased backend, and watches them for a stall."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import orjson

from gateway.backend.backend import Backend
from gateway.backend.errors import checked
from gateway.backend.http import Exchange, Stalled, TransportError
from gateway.backend.pace import Work, pace_of
from gateway.backend.watchdog import Watchdog
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.request.leasing.token_types import with_typed_documents
from gateway.request.stages import Admitted
from gateway.wire.json import SMALL

BYTES_PER_TOKEN = 2  # most text has more, and the allowance has a margin for the rest


class Reader(Protocol):
    """Takes a backend's stream."""

    @property
    def heard(self) -> float:
        """When the last event came."""

    @property
    def closing(self) -> list[Json]: ...

    @property
    def prompt_read(self) -> bool:
        """Whether the backend has said that it has read all of a lone prompt."""

    def feed(self, data: bytes) -> None: ...


@dataclass(slots=True)
class Channel:
    """A request's calls to one backend. Each raises TransportError, or GatewayError unless it gets a 200."""

    request: Admitted
    backend: Backend
    latest: Exchange | None = None
    usage: Usage | None = None  # of a finished answer, with what this backend had cached

    async def ask(self, path: str, body: Json) -> Json:
        """A small question about the request."""
        payload = orjson.dumps(body | {"model": self.request.model.name})
        return decode_answer(await self.send("POST", path, payload))

    async def send(self, method: str, path: str, payload: bytes, reader: Reader | None = None) -> bytes:
        """With a `reader`, the answer is to be a stream, and goes there."""
        request, backend, stall = self.request, self.backend, self.request.settings.timeouts.stall
        if backend.capabilities.token_types and path == "/v1/rerank":
            payload = await with_typed_documents(payload, self.ask)
        try:
            sent = await self.exchange(method, path, payload, reader, stall)
        except Stalled:
            # Tokenizing runs beside the main loop and always ends, so a slow one is no reason to kill.
            if path == "/tokenize" and time.monotonic() - backend.answered_at < stall:
                message = "tokenizing took longer than `timeouts.stall`; send less text"
                raise GatewayError(Code.REQUEST_TOO_LARGE, message) from None
            raise
        body = checked(sent)
        if reader and not sent.streamed:
            raise GatewayError(Code.BACKEND_FAILED, "the backend did not answer with a stream")
        if reader and reader.closing and not request.reading.media:
            backend.silence.pace.learn(*pace_of(reader.closing[-1].get("timings")))
        return body

    async def exchange(
        self, method: str, path: str, payload: bytes, reader: Reader | None, stall: float
    ) -> Exchange:
        """Returns once the response has ended, whatever its status."""
        backend, record = self.backend, self.request.observation.record
        headers = backend.headers(record.id, self.request.sender)
        if record.trace_headers:
            headers = headers | record.trace_headers
        keep_idle = 0 if reader else backend.capabilities.slots
        sent = self.latest = await backend.endpoint.send(
            method, path, payload, reader.feed if reader else None, headers, keep_idle
        )
        sent.on_head = self._read_head
        work = partial(self._work, path, len(payload), reader)
        await Watchdog(sent, backend, stall, (lambda: reader.heard) if reader else float, work).wait()
        return sent

    def _read_head(self, headers: Mapping[bytes, bytes]) -> None:
        """Takes the headers of a response, and hangs up on one that there is no memory for."""
        reply = self.request.reply
        if read := self.backend.header_reader(reply.headers):
            read(headers)
        if reply.hold and self.latest and (size := int(headers.get(b"content-length", 0))) > SMALL:
            try:
                reply.hold(size)
            except GatewayError as error:
                self.latest.close(error)

    def _work(self, path: str, sent: int, reader: Reader | None) -> Work:
        """What the backend may still have to read. A lone answer's first token follows all of its prompt."""
        reading = self.request.reading
        answering = reader and reader.heard and reading.slots == 1 and not reading.body.get("return_progress")
        is_read = answering or (reader and reader.prompt_read)
        if is_read or not reading.slots or path in ("/tokenize", "/apply-template"):
            return Work()
        # A continued answer is sent as a prompt too, and a query is read once for each document.
        tokens = max(sent, sum([prompt.size for prompt in reading.prompts])) // BYTES_PER_TOKEN
        images = sum([url == "data:" for url in reading.media])  # a chat marks each part
        return Work(tokens, images or len(reading.media))


def decode_answer(body: bytes) -> Json:
    try:
        answer: Json = orjson.loads(body.decode(errors="replace"))
    except orjson.JSONDecodeError:
        raise TransportError("the backend's answer is not JSON") from None
    return answer
