"""What has been relayed of an answer: raw events, parsed only if something needs them."""

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Choice, gather
from gateway.dialects.base import Generative, Send
from gateway.pipeline.job import Job
from gateway.wire import sse
from gateway.wire.spool import Spool


class Transcript:
    __slots__ = ("_count", "_job", "_parsed", "_raw", "_send", "begun")

    def __init__(self, job: Job, dialect: Generative, send: Send | None) -> None:
        self._job, self._send = job, send
        self._parsed: list[Json] = []
        self._raw = Spool()  # the events after those
        self._count = -dialect.opening_events * job.reading.slots
        self.begun = False

    def deliver(self, events: bytes) -> None:
        if self._send:
            self._send(events)
        if not self.begun:
            self.expect(0)
        self._count += events.count(sse.END)
        self._raw.add(events)

    def expect(self, events: int) -> None:
        """Counts events that have arrived, and that `adopt` will bring."""
        self._count += events
        if not self.begun:
            self.begun, self._job.output_began = True, self._send is not None
            self._job.observation.generating(self.tokens)

    def adopt(self, events: list[Json]) -> None:
        self._parsed, self._count = events, min(self._count, len(events))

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


def choices(dialect: Generative, events: list[Json]) -> dict[int, Choice]:
    return gather(piece for event in events for piece in dialect.pieces(event))
