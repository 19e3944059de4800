"""Makes a request's calls to a server of OpenAI's API, and observes the pauses that it asks for."""

import math
import re
import time

import orjson

from gateway.backend.http import Exchange, Stalled
from gateway.backend.openai import OpenAIBackend, Spelling
from gateway.core.edits import without
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.fleet.demand import Demand
from gateway.request.leasing.channel import Channel, Reader
from gateway.request.openai import bodies, errors
from gateway.request.openai.events import Events
from gateway.request.stages import Admitted
from gateway.wire import sse

_VECTORS = re.compile(rb'"(data|results)": ?\[')  # they are large, so they are not parsed
_LIMIT_TOO_HIGH = re.compile(r"max_(completion_|new_)?tokens.*(too large|less than|exceed|range|<=)")


class Throttled(GatewayError):
    """This server wants a pause, and another of the model's does not."""


def demand_of(request: Admitted, demand: Demand) -> Demand:
    """One slot, whatever its inputs, on a server that wants no pause. Raises if there is none."""
    if not demand.slots:
        return demand
    if error := _refusal(request, *request.model.settings.urls):
        raise error
    paused = {url for url in request.model.paused_until if _refusal(request, url)}
    return demand._replace(slots=min(demand.slots, 1), unfit=demand.unfit | paused)


def _refusal(request: Admitted, *urls: str) -> GatewayError | None:
    left = min(request.model.paused_until.get(url, 0) for url in urls) - time.monotonic()
    message = f"the server of '{request.offer.name}' is overloaded or rate limited, and has asked for a pause"
    return GatewayError(Code.QUEUE_FULL, message, retry_after=math.ceil(left)) if left > 0 else None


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
            if not _VECTORS.search(answer := (await self._call(body, None)).body):
                raise errors.translated(errors.error_in(answer), 200, request)
            return answer.lstrip()
        events = Events(request, self.backend.spelling, reader.feed if reader else gathered.append)
        if not (sent := await self._call(body, events)).streamed:
            events.feed(sse.encode(errors.error_in(sent.body)))  # some servers answer in one piece
        events.end(dialect.max_tokens(body))
        if reader:
            return b""
        said = sse.decode_all(b"".join(gathered))
        closing = [each for each in said if dialect.is_closing(each)]
        return orjson.dumps(dialect.assemble([each for each in said if each not in closing], closing, body))

    async def _call(self, body: Json, events: Events | None) -> Exchange:
        """Asks again in other words where the server objects to ours. Raises unless it ends with a 200."""
        request, spelling, address = self.request, self.backend.spelling, str(self.backend.endpoint.address)
        timeouts, path, left_out = request.settings.timeouts, bodies.PATHS[request.dialect.path], set[str]()
        patience = max(timeouts.stall, timeouts.load)  # it may be loading, queueing or thinking unseen
        while not (error := _refusal(request, address)):
            asked = without(bodies.restated(body, request, spelling), *left_out)
            try:
                sent = await self.exchange("POST", path, orjson.dumps(asked), events, patience)
            except Stalled:
                message = (
                    f"the server of '{request.offer.name}' was silent for {patience:g} s (`timeouts.load`)"
                )
                raise GatewayError(Code.BACKEND_STALLED, message) from None
            if sent.status == 200:
                return sent
            error = errors.translated(errors.error_in(sent.body), sent.status, request)
            if pause := errors.pause_asked(sent.status, sent.headers, time.time()):
                request.model.paused_until[address] = time.monotonic() + pause
                error = error.with_details(retry_after=pause)
                break
            if error.status == 400:
                left_out |= _learn(error, asked, spelling)
                if "reasoning_effort" in left_out:
                    request.reply.headers[bodies.IGNORED] = "reasoning_effort"
            if error.status != 400 or asked == without(bodies.restated(body, request, spelling), *left_out):
                raise error
        if _refusal(request, *request.model.settings.urls):
            raise error
        raise Throttled(error.code, error.message, **error.details)


def _learn(error: GatewayError, asked: Json, spelling: Spelling) -> set[str]:
    """Corrects the spelling, or names the fields without which the answer would be as good."""
    said, is_high = error.message, asked.get(spelling.limit, 0) > 1024
    if error.code is Code.CONTEXT_LENGTH_EXCEEDED or (is_high and _LIMIT_TOO_HIGH.search(said)):
        return {spelling.limit}  # agents send a huge one by habit, and the server's own is lower
    if "max_completion_tokens" in said and "max_tokens" in asked:
        spelling.limit = "max_completion_tokens"
    elif "reasoning_content" in said:
        spelling.thought = spelling.thought or "reasoning_content"
    elif re.search(r"reasoning.effort|support (thinking|reasoning)", said, re.I):
        return {"reasoning_effort"} & asked.keys()  # as with a model of our own that does not reason
    return {"stream_options"} if "stream_options" in said else set()
