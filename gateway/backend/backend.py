"""A running llama-server, and whether it is getting anywhere."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

import orjson

from gateway.backend.errors import from_response
from gateway.backend.http import (
    AlreadyHung,
    Endpoint,
    Exchange,
    HeaderReader,
    Stalled,
    TransportError,
    Unreachable,
)
from gateway.backend.pace import SAMPLE_TOKENS, pace_of
from gateway.backend.silence import SilenceBudget
from gateway.backend.slots import Slots, read_slots
from gateway.core.capabilities import Capabilities
from gateway.core.model import Kind
from gateway.core.sender import Sender
from gateway.core.types import Json

POLL_SECONDS = 0.025
ANSWER_SECONDS = 10  # for a route that does not wait for the main loop
WIND_DOWN_LOOKS = 3  # at most, since /slots does not say whose work a slot holds
_STUCK = "its slots are busy, and get no further"
_CLOCK_TICK = 0.01  # in which CPU time is counted


class Backend:
    """A llama-server that is up: its address, its capabilities, and when it last made progress."""

    def __init__(self, endpoint: Endpoint, capabilities: Capabilities, kind: Kind | None = None) -> None:
        self.endpoint = endpoint
        self.capabilities = capabilities
        self.kind = kind  # of a server that someone else runs, where it is known
        self._worked_at = 0.0
        self._slots: Slots | None = None  # at the latest look
        self.answered_at = 0.0  # when its main loop last turned, at work or not
        self._probe: asyncio.Task[TransportError | None] | None = None
        self.silence = SilenceBudget()
        self._excused_from = self._alive_at = 0.0
        self._excusing: asyncio.Task[None] | None = None
        self._knocking: asyncio.Task[None] | None = None

    def headers(self, request_id: str, sender: Sender) -> dict[str, str]:
        """What it is told about a request, beside the body."""
        return {"X-Request-Id": request_id}

    def header_reader(self, for_client: dict[str, str]) -> HeaderReader | None:
        """What takes the headers of its response, if any of them concern the client."""
        return None

    def last_worked(self, patience: float) -> float:
        """When it was last seen at work. Starts the next look, which takes at most `patience` seconds.

        /slots shows that a prompt is being processed, where /health would answer even if the server hung.
        """
        self._next_look(patience)
        return self._silent_from

    @property
    def _silent_from(self) -> float:
        """Its work excuses a silence only while it is not frozen: its process runs, or /health answers."""
        alive_at = max(self._alive_at, self.silence.ran_at)
        return max(self._worked_at, min(self._excused_from, alive_at))

    def saw_event(self, at: float) -> None:
        """An event of any stream is a sign of work too, and comes when no thread is left for /slots."""
        self._worked_at = max(self._worked_at, at)

    async def catch_up(self, patience: float) -> TransportError | None:
        """Waits until its main loop has taken up the tasks it has now. Returns how it failed, if it did.

        A look that is under way may show a failure, but its answer may be older than those tasks.
        """
        if self._probe and not self._probe.done() and (failure := await asyncio.shield(self._probe)):
            return failure
        return await asyncio.shield(self._next_look(patience))

    async def wind_down(self, patience: float) -> TransportError | None:
        """Waits out the tokens that follow a hang-up. Returns how it failed meanwhile, if it did."""
        for _ in range(WIND_DOWN_LOOKS):
            if (failure := await self.catch_up(patience)) or not (self._slots and self._slots.busy):
                return failure
            await asyncio.sleep(POLL_SECONDS)
        return None

    def _next_look(self, patience: float) -> asyncio.Task[TransportError | None]:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._look(patience))
        if self._excusing is None or self._excusing.done():
            self._excusing = asyncio.create_task(self._keep_excusing(patience))
        return self._probe

    async def _keep_excusing(self, patience: float) -> None:
        while self.silence.in_hand or (self._probe and not self._probe.done()):
            excused = self.silence.excused_from(self._worked_at, self.capabilities.n_ctx, patience)
            if excused > self._worked_at:
                # Never ahead of the clock, since the work may end sooner.
                self._excused_from = max(self._excused_from, min(excused, time.monotonic()))
                if self._knocking is None or self._knocking.done():
                    self._knocking = asyncio.create_task(self._knock(patience))
            await asyncio.sleep(min(patience / 8, ANSWER_SECONDS))

    async def _knock(self, patience: float) -> None:
        if await answers(self.endpoint, patience):
            self._alive_at = time.monotonic()

    async def _look(self, patience: float) -> TransportError | None:
        """Ends once its main loop has turned, or has not for `patience` seconds beyond its excuse."""
        pauses, began = _pauses(patience), time.monotonic()
        while True:
            asked = time.monotonic()
            try:
                response = await self.endpoint.fetch("GET", "/slots", seconds=patience)
            except Stalled as failure:
                if self._silent_from <= asked:
                    return failure
                continue
            except TransportError as failure:
                # `Unreachable` would clear the request that the look is about.
                return TransportError(str(failure))
            if response.status != 200 or self._has_turned(read_slots(response.body)):
                return None
            if (pause := next(pauses, None)) is None:
                if self._silent_from <= max(began, time.monotonic() - patience):
                    return Stalled(_STUCK)
                pause = min(patience / 8, 1)
            await asyncio.sleep(pause)

    def _has_turned(self, slots: Slots | None) -> bool:
        before, self._slots = self._slots, slots
        if slots:
            self.silence.saw(slots)
        if slots and slots.stuck_since(before):
            return False
        self.answered_at = time.monotonic()
        if slots and slots.worked_since(before):
            self._worked_at = self.answered_at
        return True


def _pauses(patience: float) -> Iterator[float]:
    """They grow, and add up to `patience`. A clock would also count time in which we were suspended."""
    waited = 0.0
    while waited < patience:
        yield (pause := min(POLL_SECONDS + waited / 4, 1))
        waited += pause


async def wait_until_up(endpoint: Endpoint, keep_knocking: Callable[[], bool]) -> None:
    """Returns once the model has loaded. Raises if nothing listens and `keep_knocking` says no."""
    started = time.monotonic()
    while True:
        try:
            health = await endpoint.fetch("GET", "/health", seconds=ANSWER_SECONDS)
            if health.status == 200:
                return
            if health.status != 503:
                raise from_response(health.status, health.body)
        except TransportError:
            if not keep_knocking():
                raise
        await asyncio.sleep(min(POLL_SECONDS + (time.monotonic() - started) / 50, 1))


async def shows_slots(endpoint: Endpoint, patience: float) -> bool:
    """Raises TransportError if it hangs, which no other route that costs no work can show."""
    first = None
    for pause in _pauses(patience):
        if not _succeeded(response := await endpoint.fetch("GET", "/slots", seconds=patience)):
            return False
        slots = read_slots(response.body)
        first = first or slots
        if not (slots and slots.stuck_since(first)):
            return True
        await asyncio.sleep(pause)
    raise Stalled(_STUCK)


async def do_least_work(endpoint: Endpoint, kind: Kind | None, patience: float) -> bool:
    """Whether it does work of this kind. Raises TransportError if it hangs, or has no slot to spare."""
    return _succeeded(await endpoint.fetch("POST", *_request(kind or Kind.CHAT, "a"), patience))


async def measure_pace(backend: Backend, kind: Kind | None, patience: float) -> None:
    """Times a short prompt, so that even its first request is judged by its speed. Raises TransportError."""
    endpoint, pace, meter = backend.endpoint, backend.silence.pace, backend.silence.meter or (lambda: (0, 0))
    if not backend.capabilities.width:
        return
    pace.width = backend.capabilities.width
    for each in [kind] if kind else [Kind.CHAT, Kind.RERANK, Kind.EMBEDDING]:  # a reranker takes both
        meter()
        began = time.monotonic()
        response = await endpoint.fetch("POST", *_request(each, " a" * SAMPLE_TOKENS), patience)
        if _succeeded(response):
            seconds = time.monotonic() - began
            with contextlib.suppress(ValueError, AttributeError):  # its own figure leaves out any queue
                seconds = pace_of(orjson.loads(response.body).get("timings"))[1] or seconds
            pace.learn(SAMPLE_TOKENS, seconds)
            pace.thread_seconds = (meter()[0] + _CLOCK_TICK) / SAMPLE_TOKENS
            return


async def answers(endpoint: Endpoint, patience: float) -> bool:
    with contextlib.suppress(TransportError):
        return (await endpoint.fetch("GET", "/health", seconds=patience)).status == 200
    return False


def _request(kind: Kind, text: str) -> tuple[str, bytes]:
    requests: dict[Kind, tuple[str, Json]] = {
        Kind.CHAT: ("/completion", {"prompt": text, "n_predict": 1, "cache_prompt": False}),
        Kind.EMBEDDING: ("/v1/embeddings", {"input": text}),
        Kind.RERANK: ("/v1/rerank", {"query": text, "documents": ["a"]}),
    }
    path, body = requests[kind]
    return path, orjson.dumps(body)


async def rule_out_a_hang(endpoint: Endpoint, kind: Kind | None, patience: float) -> None:
    """Raises Unreachable if a request would fail there through no fault of its own."""
    try:
        if not await shows_slots(endpoint, patience):
            await do_least_work(endpoint, kind, patience)
    except TransportError as failure:
        raise (AlreadyHung if isinstance(failure, Stalled) else Unreachable)(str(failure)) from None


def _succeeded(response: Exchange) -> bool:
    """Raises TransportError if the answer is a proxy's, for a server that gave none."""
    error = None if response.status == 200 else from_response(response.status, response.body)
    if isinstance(error, TransportError):
        raise error
    return response.status == 200
