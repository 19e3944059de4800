"""Runs work on a backend, and again on the next one when that fails: budget, blame and quarantine."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import orjson
import structlog

from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.fleet.base import Fleet, Lease, check_kind
from gateway.pipeline.job import Job
from gateway.pipeline.relay import Relay
from gateway.policy.blame import Cause, Fault, Suspects
from gateway.policy.bucket import Bucket
from gateway.policy.entities import Ask
from gateway.telemetry.metrics import Metrics
from gateway.upstream.backend import Backend, rule_out_a_hang
from gateway.upstream.errors import from_response
from gateway.upstream.http import Cut, Exchange, Stalled, Unreachable
from gateway.upstream.watchdog import Watchdog

T = TypeVar("T")
log = structlog.get_logger()

NODE_FAILURES = 6  # enough to share a backend with a poison request until that is convicted
FRONT_FAILURES = 2  # each node has retried already
UNREACHED_TRIES = 16
# Retries may add a fifth to the load, beyond a reserve that covers every stream of a crashed backend.
BUDGET_RESERVE, BUDGET_PER_SECOND, BUDGET_PER_REQUEST = 2048, 2, 0.2
_TAKE_A_SLOT = ("/completion", "/v1/rerank")
# What a node may say of itself and not of the request, so that a front tries another.
_OF_ONE_NODE = (
    Code.MODEL_UNAVAILABLE,
    Code.MODEL_NOT_FOUND,
    Code.QUEUE_FULL,
    Code.BACKEND_FAILED,
    Code.BACKEND_STALLED,
)


class Attempts:
    def __init__(self, fleet: Fleet, metrics: Metrics, settings: Settings) -> None:
        self._fleet, self._metrics = fleet, metrics
        self.settings = settings
        self.suspects = Suspects(lambda: self.settings.timeouts.quarantine, time.monotonic)
        self._budget = Bucket(BUDGET_RESERVE, BUDGET_PER_SECOND)
        self._aftermaths: set[asyncio.Task[None]] = set()

    def admit(self, job: Job) -> None:
        self._budget.refund(BUDGET_PER_REQUEST)
        self._refuse_if_convicted(job)

    def may_retry(self) -> bool:
        return self._budget.take(time.monotonic()) == 0

    async def run(
        self, job: Job, ask: Ask, work: Callable[[Backend], Awaitable[T]], ahead: bool = False
    ) -> T:
        record, failures, unreached = job.record, 0, 0
        declined: dict[str, GatewayError] = {}  # by node
        while True:
            alone = bool(self.suspects) and self.suspects.must_run_alone(job.fingerprint)
            asked = time.monotonic()
            lease = await self._fleet.lease(record.model, ask._replace(alone=True) if alone else ask, ahead)
            record.queue_wait = (record.queue_wait or 0) + time.monotonic() - asked
            address, sent, abandoned, unjudged = str(lease.backend.endpoint.address), False, False, None
            try:
                if address in declined:
                    raise declined[address]
                self._refuse_if_convicted(job)  # a twin may have been convicted while this one waited
                check_kind(record.model, lease.backend.kind, job.dialect.kind)
                if alone:  # the next failure convicts it
                    await rule_out_a_hang(
                        lease.backend.endpoint, job.dialect.kind, self.settings.timeouts.stall
                    )
                sent = True
                result = await work(lease.backend)
                if self.suspects and ask.slots:
                    self.suspects.acquit(job.fingerprint)
                return result
            except Cut as cut:
                reached = not isinstance(cut, Unreachable)
                failures, unreached, ahead = failures + reached, unreached + (not reached), True
                unjudged = cut  # the client may leave during the diagnosis
                fault = await self._judge(job, lease, cut)
                unjudged = None
                self._refuse_if_convicted(job)
                most = NODE_FAILURES if self._fleet.judges else FRONT_FAILURES
                if failures >= most or unreached >= UNREACHED_TRIES or not self.may_retry():
                    raise _given_up(record.model, fault, isinstance(cut, Stalled)) from None
            except GatewayError as error:
                if self._fleet.judges or error.code not in _OF_ONE_NODE or address in declined:
                    raise
                declined[address] = error
                failures += error.code in (Code.BACKEND_FAILED, Code.BACKEND_STALLED)
                if failures >= FRONT_FAILURES or len(declined) >= UNREACHED_TRIES or not self.may_retry():
                    raise
            except asyncio.CancelledError:
                abandoned = sent and self._fleet.judges and ask.slots > 0
                raise
            finally:
                if abandoned or unjudged:
                    task = asyncio.create_task(self._see_out(job, lease, unjudged))
                    self._aftermaths.add(task)
                    task.add_done_callback(self._aftermaths.discard)
                else:
                    lease.release(record.usage)
            ask = ask._replace(avoid=ask.avoid | {address})

    async def exchange(
        self,
        job: Job,
        backend: Backend,
        request: tuple[str, str, bytes],
        relay: Relay | None = None,
    ) -> Exchange:
        """One watched request. Raises unless the answer is a 200. With a `relay`, that is to be a stream."""
        headers = {"X-Request-Id": job.record.id}
        if not self._fleet.judges:
            headers |= {"X-Gateway-Key": job.record.key.encode("unicode_escape").decode()}
            headers |= {} if job.keep_alive is None else {"X-Gateway-Keep-Alive": str(job.keep_alive)}
        # On a used TCP connection, a response that is written in pieces waits 40 ms for a delayed
        # acknowledgement. Streams are written so, and in old builds every response is.
        spares = 0 if relay or backend.props.legacy else backend.props.slots
        exchange = job.exchange = await backend.endpoint.send(
            *request, relay.feed if relay else None, headers, spares
        )
        exchange.on_head = None if self._fleet.judges else job.adopt_headers
        stall = self.settings.timeouts.stall
        watchdog = Watchdog(exchange, backend, stall, (lambda: relay.heard) if relay else float)
        try:
            await watchdog.wait(plain_generation=not relay and isinstance(job.dialect, Generative))
        except Stalled:
            # Tokenizing runs beside the main loop and always ends, so a slow one is no reason to kill.
            if request[1] == "/tokenize" and time.monotonic() - backend.answered_at < stall:
                message = "tokenizing took longer than `timeouts.stall`; send less text"
                raise GatewayError(Code.REQUEST_TOO_LARGE, message) from None
            raise
        if exchange.status != 200:
            raise from_response(exchange.status, exchange.body)
        return exchange

    async def ask(self, job: Job, path: str, body: Json, backend: Backend | None = None) -> Json:
        """A small question about a request, to the backend that it holds or else to any."""

        async def work(backend: Backend) -> Json:
            payload = orjson.dumps(body | {"model": job.record.model})
            return decode_answer((await self.exchange(job, backend, ("POST", path, payload))).body)

        if backend:
            return await work(backend)
        return await self.run(job, Ask(job.record.arrived, job.record.key, int(path in _TAKE_A_SLOT)), work)

    async def _see_out(self, job: Job, lease: Lease, cut: Cut | None) -> None:
        """Holds the slot of a client that has left, until the backend has let go of its request or failed.

        Clients give up sooner than a stall is declared. Else a request that hangs its backend would never
        be blamed, and the next one would be.
        """
        try:
            if job.exchange:
                await job.exchange.done  # or the question could overtake the request
            if cut := cut or await lease.backend.wind_down(self.settings.timeouts.stall):
                await self._judge(job, lease, cut)
        finally:
            lease.release()

    async def _judge(self, job: Job, lease: Lease, cut: Cut) -> Fault:
        """Learns what happened to the backend, and holds it against the request."""
        record, model = job.record, job.record.model
        fault = await lease.fault(isinstance(cut, Stalled), not isinstance(cut, Unreachable))
        log.info("attempt failed", request_id=record.id, model=model, cause=fault.cause, detail=str(cut))
        if self._fleet.judges and self.suspects.record(job.fingerprint, fault):
            self._metrics.quarantines.labels(model).inc()
            log.warning("request quarantined", request_id=record.id, model=model, key=record.key)
        return fault

    def _refuse_if_convicted(self, job: Job) -> None:
        if self.suspects and self.suspects.is_quarantined(job.fingerprint):
            seconds = self.settings.timeouts.quarantine
            message = f"this request crashed or hung its backend repeatedly, and is refused for {seconds:g} s"
            raise GatewayError(Code.REQUEST_QUARANTINED, message)


def decode_answer(body: bytes) -> Json:
    try:
        answer: Json = orjson.loads(body.decode(errors="replace"))
    except orjson.JSONDecodeError:
        raise Cut("the backend's answer is not JSON") from None
    return answer


def _given_up(model: str, fault: Fault, stalled: bool) -> GatewayError:
    code = Code.BACKEND_STALLED if stalled or fault.cause is Cause.STALL else Code.BACKEND_FAILED
    return GatewayError(code, f"the backend of model '{model}' failed, and retries are spent: {fault.detail}")
