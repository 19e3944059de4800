"""What has been relayed of an answer: raw events, parsed only if something needs them."""

import math
from copy import copy
from typing import Self

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Choice, gather
from gateway.dialects.base import Generative
from gateway.request.job import Job
from gateway.answer.progress import PROGRESS
from gateway.wire import sse
from gateway.wire.spool import Spool


class Transcript:
    __slots__ = ("_count", "_due", "_job", "_parsed", "_raw", "_send", "begun", "opening", "shows_progress")

    def __init__(self, job: Job) -> None:
        self._job, self._send = job, job.send
        self._parsed: list[Json] = []
        self._raw = Spool()  # the events after those
        self._count = -job.reading.slots  # the event that names the role has no token
        self._due = 0 if job.growth else math.inf  # at which count the lease is told
        self.begun = False
        self.opening: Usage | None = None  # the prompt, as the first backend to read it saw it
        self.shows_progress = bool(job.send and job.body.get("return_progress"))

    @classmethod
    def apart(cls, job: Job) -> Self:
        """For an answer that is not the client's."""
        other = copy(job)
        other.send, other.observation = None, job.observation.aside()
        return cls(other)

    def deliver(self, events: bytes) -> None:
        if self._send:
            self._send(events)
        if not self._raw.size:
            self._job.output_began = self._send is not None
            self.expect(0)
        self._count += events.count(sse.END)
        if self.shows_progress:
            self._count -= events.count(PROGRESS)
        self._raw.add(events)
        if self._count >= self._due:
            self._report()

    def open(self, prompt: Usage) -> None:
        self.opening = prompt
        self._job.observation.count(prompt)

    def so_far(self) -> Usage:
        return (self.opening or Usage())._replace(generated=self.tokens())

    def expect(self, events: int) -> None:
        """Counts events that have arrived, and are not delivered yet."""
        self._count += events
        if not self.begun:
            self.begun = True
            self._job.observation.generating(self.tokens)
        if self._count >= self._due:
            self._report()

    def adopt(self, events: list[Json]) -> None:
        self._parsed = events

    def tokens(self) -> int:
        """A lower bound: a token that adds no text has no event."""
        return max(self._count, 0)

    def events(self) -> list[Json]:
        if not self._raw.size:
            return self._parsed
        try:
            return self._parsed + [event for block in self._raw.blocks() for event in sse.decode_all(block)]
        except ValueError:
            raise GatewayError(Code.BACKEND_FAILED, "the backend sent a broken event") from None

    def _report(self) -> None:
        job = self._job
        job.generated = self.tokens()
        self._due = job.lease.grow(job.generated) if job.lease else math.inf


def choices(dialect: Generative, events: list[Json]) -> dict[int, Choice]:
    return gather(piece for event in events for piece in dialect.pieces(event))
