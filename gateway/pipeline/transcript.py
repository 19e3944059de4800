"""What has been relayed of an answer: raw events, parsed only if something needs them."""

import time

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Choice, gather
from gateway.dialects.base import Generative
from gateway.pipeline.job import Job
from gateway.wire import sse
from gateway.wire.spool import Spool


class Transcript(Spool):
    __slots__ = ("_record", "_send")

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._record, self._send = job.record, job.send

    @property
    def seen(self) -> bool:
        """Whether the client has any of it, so that the answer cannot begin again."""
        return self._send is not None and self.size > 0

    def deliver(self, events: bytes) -> None:
        if self._send:
            self._send(events)
        if not self.size and self._record.first_token is None:
            self._record.first_token = time.monotonic() - self._record.arrived
        self.add(events)

    def events(self) -> list[Json]:
        try:
            return [event for block in self.blocks() for event in sse.decode_all(block)]
        except ValueError:
            raise GatewayError(Code.BACKEND_FAILED, "the backend sent a broken event") from None


def choices(dialect: Generative, events: list[Json]) -> dict[int, Choice]:
    return gather(piece for event in events for piece in dialect.pieces(event))
