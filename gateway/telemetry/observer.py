"""Collects what happens to each request, and passes it to the sinks."""

import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gateway.core.errors import GatewayError
from gateway.core.sender import Sender
from gateway.core.usage import Usage

OK, CLIENT_CLOSED, RUNNING = "ok", "client_closed", "running"  # the outcomes that are no error code
MAX_INCIDENTS = 16  # that a record keeps
MAX_RELAYED = 4096  # requests whose count a front can still ask for
# An answer is stalled once no token has come for this many seconds, and for this many times its usual gap.
STALL_SECONDS, STALL_GAPS = 2, 5
_NOTHING = Usage()


class Incident(NamedTuple):
    """Something out of the ordinary in a request's life, such as a retry."""

    kind: Literal["attempt_failed", "retry", "resume", "pause", "fallback", "quarantine"]
    reason: str = ""  # from a fixed list, so it may be a label
    detail: str = ""


class Cache(NamedTuple):
    """How much of a prompt was not read again, and from where; or why not."""

    source: Literal["memory", "disk", "none"]
    tokens: int = 0
    reason: str | None = None


_NO_CACHE = Cache("none")


@dataclass(slots=True, eq=False)
class Record:
    """What is known about a request so far. Only its observation writes to it."""

    id: str
    api: str
    route: str
    arrived: float
    client: str | None = None  # the address that it came from
    forwarded_for: str | None = None  # the one that a proxy, or anyone, says it came from
    key: str = ""
    account: str = ""  # whose tokens these are; for a request from a front, the front's
    identity: str = ""  # of that account; unlike a key's position, it never passes to another
    model: str = ""  # from the config, never from the request
    first_model: str = ""  # the one that it asked for, where another answered
    usage: Usage | None = None  # as its answer reports it
    total: Usage = _NOTHING  # all that it has been counted for
    n_ctx: int = 0  # of the context that an answer had
    cache_explained: Cache | None = None
    cache_miss: str = ""  # the kind of its reason, from a fixed list
    waiting_since: float | None = None
    queue_wait: float = 0  # for a slot or a load
    load_wait: float = 0  # the part of that in which the model had no backend
    preparation: float = 0  # before the first attempt, less the waits
    before_output: float | None = None  # from the first attempt to the first token, less the waits
    first_token: float | None = None
    stalled: float = 0  # in which its backend wrote nothing, or worked on a prompt and then failed
    replica: str | None = None  # of the latest lease; on a front, the node
    attempts: int = 0
    incidents: tuple[Incident, ...] = ()
    repaired: tuple[str, ...] = ()  # the kinds of repair made to its answer, such as `misplaced_call`
    trace_headers: dict[str, str] | None = None  # for its backends
    outcome: str = RUNNING
    error: GatewayError | None = None
    seconds: float = 0

    @property
    def cache(self) -> Cache:
        usage = self.usage
        return self.cache_explained or (
            Cache("memory", usage.cached) if usage and usage.cached else _NO_CACHE
        )


class Sink:
    """Receives the events that it overrides, to log or count them. No method may wait or raise."""

    def on_start(self, record: Record, headers: Mapping[str, str]) -> None:
        """A request for work has arrived. Others are told of only if they fail, by `on_end`."""

    def on_tokens(self, record: Record, prompt: int, cached: int, generated: int) -> None:
        """More tokens were used. They may come while an answer runs, and a moment after its end."""

    def on_incident(self, record: Record, incident: Incident) -> None: ...

    def on_end(self, record: Record) -> None: ...

    def close(self) -> None:
        """Sends what it still holds. This one runs in a thread, and may wait."""


class Observer:
    def __init__(self, sinks: Sequence[Sink], times_stalls: bool = True) -> None:
        """A front cannot time stalls: to it, a tool call that its node holds back would look like one."""

        def takers(event: str) -> list[Callable[..., None]]:
            overriding = (each for each in sinks if getattr(type(each), event) is not getattr(Sink, event))
            return [getattr(each, event) for each in overriding]

        self.sinks, self.times_stalls = sinks, times_stalls
        self.on_start, self.on_tokens, self.on_end = takers("on_start"), takers("on_tokens"), takers("on_end")
        self.generating: dict[Observation, Callable[[], int]] = {}  # and how many tokens each has so far
        self.relayed: OrderedDict[tuple[str, str, int], Observation] = OrderedDict()

    def begin(self, request_id: str, api: str, route: str, client: str | None = None) -> "Observation":
        return Observation(self, Record(request_id, api, route, time.monotonic(), client))

    def close(self) -> None:
        for sink in self.sinks:
            sink.close()

    def catch_up(self) -> None:
        """Gives the sinks the tokens of the answers that are running. Call it before reading a count."""
        for observation, generated in self.generating.items():
            observation.sample(generated())


class Observation:
    """Takes one request's events, updates its record, and tells the sinks."""

    __slots__ = ("_moved", "_observer", "_sampled", "_stalled_until", "counted", "counting", "record")

    def __init__(self, observer: Observer, record: Record) -> None:
        self._observer, self.record = observer, record
        self.counted = _NOTHING  # of the present answer, whose attempts count once together
        self.counting = 0  # tasks that may yet count more
        self._sampled, self._moved, self._stalled_until = 0, 0.0, 0.0  # its tokens, and when they last grew

    def started(self, headers: Mapping[str, str]) -> None:
        if forwarded := headers.get("X-Forwarded-For"):  # each proxy adds to the end
            self.record.forwarded_for = forwarded[-100:].encode("ascii", "replace").decode()
        for tell in self._observer.on_start:
            tell(self.record, headers)

    def identified(self, key: str, account: str, identity: str) -> None:
        record = self.record
        record.key, record.account, record.identity = key, account, identity

    def resolved(self, model: str) -> None:
        record = self.record
        record.model, record.first_model = model, record.first_model or model

    def waiting(self) -> None:
        self.record.waiting_since = time.monotonic()

    def waited(self, model_up_since: float) -> None:
        """Follows `waiting`, whether or not the wait got it a backend."""
        record, now = self.record, time.monotonic()
        since, record.waiting_since = record.waiting_since or now, None
        record.queue_wait += now - since
        self._moved = now
        if model_up_since > since:
            record.load_wait += min(model_up_since, now) - since

    def leased(self, replica: str) -> None:
        self.record.replica = replica

    def attempted(self) -> None:
        record = self.record
        if not record.attempts:
            record.preparation = time.monotonic() - record.arrived - record.queue_wait
        record.attempts += 1

    def cached(self, cache: Cache, miss: str = "") -> None:
        """Says more about the prompt cache than the usage can. The latest call stands."""
        self.record.cache_explained, self.record.cache_miss = cache, miss

    def generating(self, generated: Callable[[], int]) -> None:
        """Until `used` says how many tokens there were, `generated` gives a lower bound."""
        record = self.record
        if record.first_token is None:
            record.first_token = time.monotonic() - record.arrived
            record.before_output = (
                record.first_token - record.queue_wait - record.preparation - record.stalled
            )
        self._observer.generating[self], self._moved = generated, time.monotonic()

    def sample(self, generated: int) -> None:
        """Counts a running answer's tokens, and the time in which they have stopped coming."""
        record, now = self.record, time.monotonic()
        self.count(Usage(generated=generated))
        writing = self._moved - record.arrived - (record.first_token or 0) - record.stalled
        if generated != self._sampled or record.waiting_since is not None:
            self._sampled, self._moved = generated, now
        elif now - self._moved > max(STALL_SECONDS, STALL_GAPS * writing / max(generated, 1)):
            self._stall()

    def _stall(self) -> None:
        if self._observer.times_stalls:
            since, self._stalled_until = max(self._moved, self._stalled_until), time.monotonic()
            self.record.stalled += self._stalled_until - since

    def used(self, usage: Usage, n_ctx: int = 0) -> None:
        self._observer.generating.pop(self, None)
        self.record.usage, self.record.n_ctx = usage, n_ctx
        self.count(usage)

    def count_anew(self) -> None:
        """Another answer begins, which counts on top of those before it."""
        self.counted = _NOTHING

    def count(self, usage: Usage) -> None:
        """Passes on what `usage` holds beyond all that was counted of the present answer."""
        before, record = self.counted, self.record
        prompt = max(usage.prompt - before.prompt, 0)
        cached = max(usage.cached - before.cached, 0)
        generated = max(usage.generated - before.generated, 0)
        if not (prompt or cached or generated):
            return
        for tell in self._observer.on_tokens:
            tell(record, prompt, cached, generated)
        self.counted = Usage(before.prompt + prompt, before.cached + cached, before.generated + generated)
        total = record.total
        record.total = (
            self.counted
            if total is before
            else Usage(total.prompt + prompt, total.cached + cached, total.generated + generated)
        )
        if record.outcome != RUNNING:
            record.usage = self.counted

    def keep_for_front(self, sender: Sender) -> None:
        """A client can repeat a request id, so the seed that the front drew is part of the name."""
        relayed, name = self._observer.relayed, (self.record.id, sender.identity, sender.seed)
        relayed[name] = self
        relayed.move_to_end(name)
        if len(relayed) > MAX_RELAYED:
            relayed.popitem(last=False)

    def kept_for_front(self, sender: Sender) -> "Observation | None":
        return self._observer.relayed.get((self.record.id, sender.identity, sender.seed))

    def incident(self, incident: Incident) -> None:
        if incident.kind == "attempt_failed" and self.record.attempts and self.record.first_token is None:
            self._stall()
        self.record.incidents = (*self.record.incidents, incident)[-MAX_INCIDENTS:]
        for sink in self._observer.sinks:
            sink.on_incident(self.record, incident)

    def repaired(self, kind: str) -> None:
        if kind not in self.record.repaired:
            self.record.repaired += (kind,)

    def ended(self, outcome: str, error: GatewayError | None = None) -> None:
        self._observer.generating.pop(self, None)
        record = self.record
        record.outcome, record.error, record.seconds = outcome, error, time.monotonic() - record.arrived
        for tell in self._observer.on_end:
            tell(record)

    def aside(self) -> "Observation":
        """For a step on the way to the answer, which is no attempt at it."""
        record = self.record
        return Observer(()).begin(record.id, record.api, record.route)
