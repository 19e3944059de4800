"""One watched request to a backend, on a job's behalf."""

import time
from functools import partial

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.request.job import Job
from gateway.answer.progress import Reader
from gateway.request.leasing.token_types import with_typed_documents
from gateway.backend.backend import Backend
from gateway.backend.errors import from_response
from gateway.backend.http import Exchange
from gateway.backend.http import Stalled
from gateway.backend.http import TransportError
from gateway.backend.pace import Work
from gateway.backend.pace import pace_of
from gateway.backend.watchdog import Watchdog

BYTES_PER_TOKEN = 2  # most text has more, and the allowance has a margin for the rest


async def exchange(
    job: Job, backend: Backend, method: str, path: str, payload: bytes, relay: Reader | None = None
) -> Exchange:
    """Raises unless the answer is a 200. With a `relay`, that is to be a stream."""
    if backend.capabilities.token_types and path == "/v1/rerank":
        payload = await with_typed_documents(payload, partial(ask, job, backend))
    headers = backend.headers(job.observation.record.id, job.request.sender)
    if trace := job.observation.record.trace_headers:
        headers = headers | trace
    keep_idle = 0 if relay else backend.capabilities.slots
    sent = job.exchange = await backend.endpoint.send(
        method, path, payload, relay.feed if relay else None, headers, keep_idle
    )
    sent.on_head = partial(job.read_head, backend)
    stall = job.settings.timeouts.stall
    watchdog = Watchdog(
        sent,
        backend,
        stall,
        (lambda: relay.heard) if relay else float,
        partial(_work, job, path, len(payload), relay),
    )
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
    if relay and relay.closing and not job.reading.media:
        backend.silence.pace.learn(*pace_of(relay.closing[-1].get("timings")))
    return sent


def _work(job: Job, path: str, sent: int, relay: Reader | None) -> Work:
    """What the backend may still have to read. The first token of a lone answer follows all of its prompt."""
    reading = job.reading
    answering = relay and relay.heard and reading.slots == 1 and not reading.body.get("return_progress")
    if (
        answering
        or (relay and relay.prompt_read)
        or not reading.slots
        or path in ("/tokenize", "/apply-template")
    ):
        return Work()
    # A continued answer is sent as a prompt too, and a query is read once for each document.
    tokens = max(sent, sum([prompt.size for prompt in reading.prompts])) // BYTES_PER_TOKEN
    images = sum([url == "data:" for url in reading.media]) or len(reading.media)  # a chat marks each part
    return Work(tokens, images)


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
