"""Makes a request's calls to a server of OpenAI's API, and observes the pauses that it asks for."""

import asyncio
import math
import re
import time

import orjson

from gateway.accounts.budgets import RESERVATION
from gateway.backend.http import Exchange, Stalled, TransportError
from gateway.backend.openai import OpenAIBackend, Spelling
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.fleet.demand import Demand
from gateway.request.leasing.channel import Channel, Reader
from gateway.request.openai import bodies, errors, vectors
from gateway.request.openai.events import Events
from gateway.request.stages import Admitted
from gateway.wire import sse

LINGER_SECONDS = 1
_LIMIT_TOO_HIGH = re.compile(r"max_(completion_|new_)?tokens.*(too large|less than|exceed|range|<=)")


def demand_of(request: Admitted, demand: Demand) -> Demand:
    """One slot, whatever its inputs, on a server that wants no pause. Raises if there is none."""
    if not demand.slots:
        return demand
    if error := _refusal(request, *set(request.model.settings.urls) - demand.unfit):
        raise error
    paused = {url for url in request.model.paused_until if _refusal(request, url)}
    return demand._replace(slots=min(demand.slots, 1), unfit=demand.unfit | paused)


def has_another(request: Admitted, failed: frozenset[str]) -> bool:
    """Whether the model has a server besides these that wants no pause."""
    return any(not _refusal(request, url) for url in request.model.settings.urls if url not in failed)


def _refusal(request: Admitted, *urls: str) -> GatewayError | None:
    left = min((request.model.paused_until.get(url, 0) for url in urls), default=0) - time.monotonic()
    if left <= 0:
        return None
    error = errors.failed(
        request, "is overloaded or rate limited, and has asked for a pause", Code.QUEUE_FULL
    )
    return error.with_details(retry_after=math.ceil(left))


class OpenAIChannel(Channel):
    """Takes calls that are meant for llama-server, and gives the answers that it would."""

    backend: OpenAIBackend

    async def send(self, method: str, path: str, payload: bytes, reader: Reader | None = None) -> bytes:
        request, dialect = self.request, self.request.dialect
        if bodies.only_loads(request):
            return b'{"tokens":[]}'
        if path != dialect.path:
            raise bodies.unsupported(request.offer.name, path)
        body, gathered = orjson.loads(payload), list[bytes]()
        if not isinstance(dialect, Generative):
            return vectors.restated((await self._call(body, None)).body, request)
        if reader:
            await self._relay(body, dialect.max_tokens(body), reader)
            return b""
        await self._generate(
            body, dialect.max_tokens(body), Events(request, self.backend.spelling, gathered.append)
        )
        said = sse.decode_all(b"".join(gathered))
        closing = [each for each in said if dialect.is_closing(each)]
        return orjson.dumps(dialect.assemble([each for each in said if each not in closing], closing, body))

    async def _relay(self, body: Json, limit: int | None, reader: Reader) -> None:
        """A reader that has met a stop sequence wants no more, but the usage comes only at the server's end.

        That is awaited for a moment, or to the end if a budget may depend on it.
        """
        has_stopped = False

        def deliver(data: bytes) -> None:
            nonlocal has_stopped
            try:
                if not has_stopped:
                    reader.feed(data)
            except Exception:
                if not (reader.closing and body.get("stop_sequences")):
                    raise
                has_stopped = True
                if self.latest and not may_have_budget:
                    asyncio.get_running_loop().call_later(LINGER_SECONDS, self.latest.close)

        may_have_budget = RESERVATION.get() or self.request.sender.relayed
        events = Events(self.request, self.backend.spelling, deliver)
        try:
            await self._generate(body, limit, events)
        except (GatewayError, TransportError):
            if not has_stopped:
                raise
        if has_stopped and events.reported:
            reader.closing[-1] = events.usage_event()

    async def _generate(self, body: Json, limit: int | None, events: Events) -> None:
        try:
            if not (sent := await self._call(body, events)).streamed:
                events.feed(sse.encode(errors.error_in(sent.body)))  # some servers answer in one piece
            events.end(limit)
        except BaseException:
            if events.reported:  # it is paid for all the same
                self.request.observation.count(events.usage())
            raise

    async def _call(self, body: Json, events: Events | None) -> Exchange:
        """Asks again in other words where the server objects to ours. Raises unless it ends with a 200."""
        request, spelling, address = self.request, self.backend.spelling, str(self.backend.endpoint.address)
        timeouts, path = request.settings.timeouts, bodies.PATHS[request.dialect.path]
        patience = max(timeouts.stall, timeouts.load)  # it may be loading, queueing or thinking unseen
        left_out = bodies.lost_on_ollama(body, request) if spelling.is_ollama else set()
        asked = bodies.restated(body, request, spelling, left_out)
        while not (error := _refusal(request, address)):
            bodies.name_ignored(request, left_out - {"stream_options"})
            try:
                sent = await self.exchange("POST", path, orjson.dumps(asked), events, patience)
            except Stalled:
                how = f"was silent for {patience:g} s (`timeouts.load`)"
                raise errors.failed(request, how, Code.BACKEND_STALLED) from None
            if sent.status == 200:
                spelling.takes_thoughts &= bodies.THOUGHTS not in left_out
                return sent
            error = errors.translated(errors.error_in(sent.body), sent.status, request)
            if pause := errors.pause_asked(sent.status, sent.headers, time.time()):
                request.model.paused_until[address] = time.monotonic() + pause
                raise error.with_details(retry_after=pause)
            if error.status != 400:
                break
            left_out |= _learn(error, asked, spelling)
            refused, asked = asked, bodies.restated(body, request, spelling, left_out)
            if asked == refused:
                break
        raise error


def _learn(error: GatewayError, asked: Json, spelling: Spelling) -> set[str]:
    """Corrects the spelling, or names the fields without which the answer would be as good."""
    said, is_high = error.message, asked.get(spelling.limit, 0) > 1024
    if error.code is Code.CONTEXT_LENGTH_EXCEEDED or (is_high and _LIMIT_TOO_HIGH.search(said)):
        return {"max_tokens"}  # agents send a huge one by habit, and the server's own is lower
    if "max_completion_tokens" in said and "max_tokens" in asked:
        spelling.limit = "max_completion_tokens"
    elif "reasoning_effort" in asked and re.search(
        r"reasoning.effort|support (thinking|reasoning)", said, re.I
    ):
        return {"reasoning_effort"}  # as with a model of our own that does not reason
    elif spelling.thought and re.search(rf"\b{spelling.thought}\b", said):
        return {bodies.THOUGHTS}
    elif "reasoning_content" in said:
        spelling.thought = spelling.thought or "reasoning_content"
    return {"stream_options"} if "stream_options" in said else bodies.CUTS & asked.keys()
