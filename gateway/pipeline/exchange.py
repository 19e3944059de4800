"""One watched request to a backend, on a job's behalf."""

import time

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.pipeline.job import Job
from gateway.pipeline.relay import Gatherer, Relay
from gateway.upstream.backend import Backend
from gateway.upstream.errors import from_response
from gateway.upstream.http import Exchange, Stalled, TransportError
from gateway.upstream.watchdog import Watchdog


async def exchange(
    job: Job, backend: Backend, method: str, path: str, payload: bytes, relay: Relay | Gatherer | None = None
) -> Exchange:
    """Raises unless the answer is a 200. With a `relay`, that is to be a stream."""
    headers = backend.headers(job.observation.record.id, job.request.sender)
    if trace := job.observation.record.trace_headers:
        headers = headers | trace
    keep_idle = 0 if relay else backend.capabilities.slots
    sent = job.exchange = await backend.endpoint.send(
        method, path, payload, relay.feed if relay else None, headers, keep_idle
    )
    sent.on_head = backend.header_reader(job.headers)
    stall = job.settings.timeouts.stall
    watchdog = Watchdog(sent, backend, stall, (lambda: relay.heard) if relay else float)
    try:
        await watchdog.wait()
    except Stalled:
        # Tokenizing runs beside the main loop and always ends, so a slow one is no reason to kill.
        if path == "/tokenize" and time.monotonic() - backend.answered_at < stall:
            message = "tokenizing took longer than `timeouts.stall`; send less text"
            raise GatewayError(Code.REQUEST_TOO_LARGE, message) from None
        raise
    if sent.status != 200:
        raise from_response(sent.status, sent.body)
    if relay and not sent.streamed:
        raise GatewayError(Code.BACKEND_FAILED, "the backend did not answer with a stream")
    return sent


async def ask(job: Job, backend: Backend, path: str, body: Json) -> Json:
    """A small question about the job."""
    payload = orjson.dumps(body | {"model": job.model.name})
    return decode_answer((await exchange(job, backend, "POST", path, payload)).body)


def decode_answer(body: bytes) -> Json:
    try:
        answer: Json = orjson.loads(body.decode(errors="replace"))
    except orjson.JSONDecodeError:
        raise TransportError("the backend's answer is not JSON") from None
    return answer
