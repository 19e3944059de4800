"""A running llama-server, and whether it is getting anywhere."""

import asyncio
import contextlib
import time
from collections.abc import Callable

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

POLL_SECONDS = 0.025
ANSWER_SECONDS = 10  # for a route that does not wait for the main loop
WIND_DOWN_LOOKS = 3  # at most, since /slots does not say whose work a slot holds
_LEAST_WORK: dict[Kind, tuple[str, Json]] = {
    # With the prompt cache, this would abort an old build that reranks.
    Kind.CHAT: ("/completion", {"prompt": "a", "n_predict": 1, "cache_prompt": False}),
    Kind.EMBEDDING: ("/v1/embeddings", {"input": "a"}),
    Kind.RERANK: ("/v1/rerank", {"query": "a", "documents": ["a"]}),
}


class Backend:
    def __init__(self, endpoint: Endpoint, capabilities: Capabilities, kind: Kind | None = None) -> None:
        self.endpoint = endpoint
        self.capabilities = capabilities
        self.kind = kind  # of a server that someone else runs, where it is known
        self._busy, self._worked_at = False, 0.0
        self._tasks: list[object] | None = None  # of its slots, at the latest look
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

        Only the main loop answers /slots, between batches. So an answer that shows a busy slot proves that
        a prompt is being processed, where /health would answer even if the server hung.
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
            if (failure := await self.catch_up(patience)) or not self._busy:
                return failure
            await asyncio.sleep(POLL_SECONDS)
        return None

    def _next_look(self, patience: float) -> asyncio.Task[TransportError | None]:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._look(patience))
        return self._probe

    async def _look(self, patience: float) -> TransportError | None:
        response = None
        while response is None:
            asked = time.monotonic()
            try:
                response = await self.endpoint.fetch("GET", "/slots", seconds=patience)
            except Stalled as failure:
                if self._worked_at <= asked:
                    return failure
            except TransportError as failure:
                return TransportError(
                    str(failure)
                )  # `Unreachable` would clear the request that the look is about
        if response.status == 200:
            self._busy, self.answered_at = False, time.monotonic()
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # no sign of work
                self._read_slots(orjson.loads(response.body))
        return None

    def _read_slots(self, slots: list[Json]) -> None:
        """Between two batches of a list of inputs, an old build has no busy slot. Only the task ids move."""
        before, self._tasks = self._tasks, [slot.get("id_task") for slot in slots]
        self._busy = any(slot["is_processing"] for slot in slots)
        if self._busy or before not in (None, self._tasks):
            self._worked_at = self.answered_at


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
    """Raises TransportError if it hangs, which only a route that waits for the main loop can show."""
    return _succeeded(await endpoint.fetch("GET", "/slots", seconds=patience))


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
