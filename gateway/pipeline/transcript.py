"""What has been relayed of an answer: raw events, parsed only if something needs them."""

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Choice, gather
from gateway.dialects.base import Generative, Send
from gateway.pipeline.job import Job
from gateway.wire import sse
from gateway.wire.spool import Spool


class Transcript(Spool):
    __slots__ = ("_events", "_job", "_send")

    def __init__(self, job: Job, dialect: Generative, send: Send | None) -> None:
        super().__init__()
        self._job, self._send = job, send
        self._events = -dialect.opening_events * job.reading.slots

    def deliver(self, events: bytes) -> None:
        if self._send:
            self._send(events)
        if not self.size:
            self._job.output_began = self._send is not None
            self._job.observation.generating(self.tokens)
        self._events += events.count(sse.END)
        self.add(events)

    def tokens(self) -> int:
        """A lower bound: a token that adds no text has no event."""
        return max(self._events, 0)

    def events(self) -> list[Json]:
        try:
            return [event for block in self.blocks() for event in sse.decode_all(block)]
        except ValueError:
            raise GatewayError(Code.BACKEND_FAILED, "the backend sent a broken event") from None


def choices(dialect: Generative, events: list[Json]) -> dict[int, Choice]:
    return gather(piece for event in events for piece in dialect.pieces(event))
