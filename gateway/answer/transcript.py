"""What has been relayed of an answer: raw events, parsed only if something needs them."""

import math
import re

from gateway.answer.progress import PROGRESS
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Choice, gather
from gateway.dialects.base import Generative
from gateway.fleet.base import Lease
from gateway.request.stages import Prepared
from gateway.wire import sse
from gateway.wire.spool import Spool

_TEXT = re.compile(rb'"content":" ?[^"\\ ]')


class Transcript:
    """Sends events to the client, keeps them for a resume, and counts their tokens."""

    def __init__(self, request: Prepared) -> None:
        self._request, self._send = request, request.reply.send
        self._parsed: list[Json] = []
        self.spool = Spool()  # the events after those
        self._count = -request.reading.slots  # the event that names the role has no token
        self._due = math.inf  # at which count the lease is told
        self.lease: Lease | None = None  # of the present attempt
        self.begun = False
        self.flowing = False  # the client has a part of a tool call
        self.thought_is_over = False  # so that a prefill closes it, though no text has followed
        self.repeats = 0  # how many of the thought's last tokens are a loop, which a prefill leaves out
        self.opening: Usage | None = None  # the prompt, as the first backend to read it saw it
        self.shows_progress = bool(request.reply.send and request.body.get("return_progress"))

    def hand_to(self, lease: Lease) -> None:
        """An attempt begins. Where the answer can be paused, its lease is told how far it has come."""
        self.lease, self._due = lease, 0 if self._request.growth else math.inf
        if self.opening and self._request.growth:
            lease.settle(self.opening.prompt)
        if self.flowing:
            self.flow()

    def deliver(self, events: bytes) -> None:
        if self._send:
            self._send(events)
        if not self.spool.size:
            self._request.reply.began |= self._send is not None
            self.expect(0)
        self._count += events.count(sse.END)
        if self.shows_progress:
            self._count -= events.count(PROGRESS)
        self.spool.add(events)
        if self._count >= self._due:
            self._report()

    def flow(self) -> None:
        """Half a call may not be continued exactly, so from here on the answer is not paused."""
        self.flowing = True
        if self.lease:
            self.lease.allow_pause(False)

    def open(self, prompt: Usage) -> None:
        self.opening = prompt
        self._request.observation.count(prompt)
        if self.lease and self._request.growth:
            self.lease.settle(prompt.prompt)

    def so_far(self) -> Usage:
        return (self.opening or Usage())._replace(generated=self.tokens())

    def expect(self, events: int) -> None:
        """Counts events that have arrived, and are not delivered yet."""
        self._count += events
        if not self.begun:
            self.begun = True
            self._request.observation.generating(self.tokens)
        if self._count >= self._due:
            self._report()

    def adopt(self, events: list[Json]) -> None:
        self._parsed = events

    def tokens(self) -> int:
        """A lower bound: a token that adds no text has no event."""
        return max(self._count, 0)

    def events(self) -> list[Json]:
        if not self.spool.size:
            return self._parsed
        try:
            return self._parsed + [event for block in self.spool.blocks() for event in sse.decode_all(block)]
        except ValueError:
            raise GatewayError(Code.BACKEND_FAILED, "the backend sent a broken event") from None

    def has_text(self) -> bool:
        """A cheap look at the last events of a chat. False says nothing."""
        deltas = (each.get("delta") or {} for event in self._parsed[-2:] for each in event.get("choices", ()))
        return bool(_TEXT.search(self.spool.tail(1024))) or any(
            (each.get("content") or "").strip() for each in deltas
        )

    def _report(self) -> None:
        self._due = self.lease.grow(self.tokens()) if self.lease else math.inf


def choices(dialect: Generative, events: list[Json]) -> dict[int, Choice]:
    return gather(piece for event in events for piece in dialect.pieces(event))
