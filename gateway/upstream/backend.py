"""A running llama-server, and whether it is getting anywhere."""

import asyncio
import time
from collections.abc import Callable, Iterator

import orjson

from gateway.core.capabilities import Capabilities
from gateway.core.model import Kind
from gateway.core.sender import Sender
from gateway.core.types import Json
from gateway.upstream.errors import from_response
from gateway.upstream.http import (
    AlreadyHung,
    Endpoint,
    Exchange,
    HeaderReader,
    Stalled,
    TransportError,
    Unreachable,
)
from gateway.upstream.slots import Slots, read_slots

POLL_SECONDS = 0.025
ANSWER_SECONDS = 10  # for a route that does not wait for the main loop
WIND_DOWN_LOOKS = 3  # at most, since /slots does not say whose work a slot holds
_STUCK = "its slots are busy, and get no further"
_LEAST_WORK: dict[Kind, tuple[str, Json]] = {
    Kind.CHAT: ("/completion", {"prompt": "a", "n_predict": 1}),
    Kind.EMBEDDING: ("/v1/embeddings", {"input": "a"}),
    Kind.RERANK: ("/v1/rerank", {"query": "a", "documents": ["a"]}),
}


class Backend:
    def __init__(self, endpoint: Endpoint, capabilities: Capabilities, kind: Kind | None = None) -> None:
        self.endpoint = endpoint
        self.capabilities = capabilities
        self.kind = kind  # of a server that someone else runs, where it is known
        self._worked_at = 0.0
        self._slots: Slots | None = None  # at the latest look
        self.answered_at = 0.0  # when its main loop last turned, at work or not
        self._probe: asyncio.Task[TransportError | None] | None = None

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
        return self._worked_at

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
        return self._probe

    async def _look(self, patience: float) -> TransportError | None:
        """Ends once its main loop has turned, or has not for `patience` seconds."""
        pauses = _pauses(patience)
        while True:
            asked = time.monotonic()
            try:
                response = await self.endpoint.fetch("GET", "/slots", seconds=patience)
            except Stalled as failure:
                if self._worked_at <= asked:
                    return failure
                continue
            except TransportError as failure:
                # `Unreachable` would clear the request that the look is about.
                return TransportError(str(failure))
            if response.status != 200 or self._has_turned(read_slots(response.body)):
                return None
            if (pause := next(pauses, None)) is None:
                return Stalled(_STUCK)
            await asyncio.sleep(pause)

    def _has_turned(self, slots: Slots | None) -> bool:
        before, self._slots = self._slots, slots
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
    path, body = _LEAST_WORK[kind or Kind.CHAT]
    return _succeeded(await endpoint.fetch("POST", path, orjson.dumps(body), patience))


async def rule_out_a_hang(endpoint: Endpoint, kind: Kind | None, patience: float) -> None:
    """Raises Unreachable if a request would fail there through no fault of its own."""
    try:
        if not await shows_slots(endpoint, patience):
            await do_least_work(endpoint, kind, patience)
    except TransportError as failure:
        raise (AlreadyHung if isinstance(failure, Stalled) else Unreachable)(str(failure)) from None


def _succeeded(response: Exchange) -> bool:
    """Raises TransportError if the answer is a proxy's, for a server that gave none."""
    if response.status != 200 and isinstance(
        error := from_response(response.status, response.body), TransportError
    ):
        raise error
    return response.status == 200
