"""The one observer. Phases tell it what happens to a request, and it tells its sinks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gateway.core.errors import GatewayError
from gateway.core.usage import Usage

OK, CLIENT_CLOSED = "ok", "client_closed"  # the outcomes that are no error code
_NOTHING = Usage()


@dataclass(slots=True)
class Record:
    """What is known about a request so far. Only its observation writes to it."""

    id: str
    api: str
    route: str
    arrived: float
    key: str = ""
    account: str = ""  # whose tokens these are; for a request from a front, the front's
    model: str = ""  # from the config, never from the request
    usage: Usage | None = None
    n_ctx: int = 0  # of the context that an answer had
    queue_wait: float = 0
    first_token: float | None = None
    attempts: int = 0
    outcome: str = CLIENT_CLOSED
    error: GatewayError | None = None
    seconds: float = 0


class Incident(NamedTuple):
    kind: Literal["attempt_failed", "retry", "resume", "quarantine"]
    reason: str = ""  # from a fixed list, so it may be a label
    detail: str = ""


class Sink:
    """Takes the events that concern it. None of these may wait or raise."""

    def on_tokens(self, record: Record, prompt: int, cached: int, generated: int) -> None:
        """More tokens were used. They may come while an answer runs, and a moment after its end."""

    def on_incident(self, record: Record, incident: Incident) -> None: ...

    def on_end(self, record: Record) -> None: ...


class Observer:
    def __init__(self, sinks: Sequence[Sink]) -> None:
        self.sinks = sinks
        self.generating: dict[Observation, Callable[[], int]] = {}  # and how many tokens each has so far

    def begin(self, request_id: str, api: str, route: str) -> "Observation":
        return Observation(self, Record(request_id, api, route, time.monotonic()))

    def catch_up(self) -> None:
        """Gives the sinks the tokens of the answers that are running. Call it before reading a count."""
        for observation, generated in self.generating.items():
            observation.count(Usage(generated=generated()))


class Observation:
    """One request's events."""

    __slots__ = ("_counted", "_observer", "record")

    def __init__(self, observer: Observer, record: Record) -> None:
        self._observer, self.record = observer, record
        self._counted = _NOTHING

    def identified(self, key: str, account: str) -> None:
        self.record.key, self.record.account = key, account

    def resolved(self, model: str) -> None:
        self.record.model = model

    def waited(self, seconds: float) -> None:
        self.record.queue_wait += seconds

    def attempted(self) -> None:
        self.record.attempts += 1

    def generating(self, generated: Callable[[], int]) -> None:
        """Until `used` says how many tokens there were, `generated` gives a lower bound."""
        if self.record.first_token is None:
            self.record.first_token = time.monotonic() - self.record.arrived
        self._observer.generating[self] = generated

    def used(self, usage: Usage, n_ctx: int = 0) -> None:
        self._observer.generating.pop(self, None)
        self.record.usage, self.record.n_ctx = usage, n_ctx
        self.count(usage)

    def count(self, usage: Usage) -> None:
        """Passes on what `usage` holds beyond all that was counted before."""
        before = self._counted
        prompt = max(usage.prompt - before.prompt, 0)
        cached = max(usage.cached - before.cached, 0)
        generated = max(usage.generated - before.generated, 0)
        self._counted = Usage(before.prompt + prompt, before.cached + cached, before.generated + generated)
        for sink in self._observer.sinks:
            sink.on_tokens(self.record, prompt, cached, generated)

    def incident(self, incident: Incident) -> None:
        for sink in self._observer.sinks:
            sink.on_incident(self.record, incident)

    def ended(self, outcome: str, error: GatewayError | None = None) -> None:
        self._observer.generating.pop(self, None)
        record = self.record
        record.outcome, record.error, record.seconds = outcome, error, time.monotonic() - record.arrived
        for sink in self._observer.sinks:
            sink.on_end(record)

    def aside(self) -> "Observation":
        """For a step on the way to the answer, which is no attempt at it."""
        record = self.record
        return Observer(()).begin(record.id, record.api, record.route)
