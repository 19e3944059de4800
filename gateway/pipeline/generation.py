"""One answer, over as many backends as it takes: forward, resume, verify, end."""

import contextlib
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Carried, Choice, Usage, gather
from gateway.dialects.base import Generative, Reading, count_tokens
from gateway.pipeline.attempts import Attempts, decode_answer
from gateway.pipeline.job import Job
from gateway.pipeline.relay import Relay
from gateway.pipeline.splice import Diverged, Splice
from gateway.policy.entities import Ask
from gateway.preflight.constraints import Judge, Promise
from gateway.telemetry.metrics import Metrics
from gateway.upstream.backend import Backend
from gateway.upstream.http import Cut
from gateway.wire import sse
from gateway.wire.spool import Spool

OUTPUT_RETRIES = 2
_RANDOM_SEEDS = (None, -1, 2**32 - 1)


@dataclass(frozen=True, slots=True)
class Ended:
    """How a backend ended the answer."""

    closing: list[Json]
    finishes: dict[int, bool]  # whether each choice was cut
    usage: Usage
    carried: Carried
    legacy: bool
    plain: bytes | None = None  # the whole response, if the backend did not stream


class Generation:
    def __init__(self, job: Job, reading: Reading, ask: Ask, attempts: Attempts, metrics: Metrics) -> None:
        assert isinstance(job.dialect, Generative)
        self._job, self._dialect, self._reading, self._ask = job, job.dialect, reading, ask
        self._attempts, self._metrics = attempts, metrics
        self._transcript = Spool()  # raw events, parsed only if something needs them
        self._tried = False
        self._send = job.send
        # A replay can repeat an answer only if it has the same seed.
        if job.body.get("seed") in _RANDOM_SEEDS and reading.slots == 1:
            job.body["seed"] = random.getrandbits(31)

    async def run(self, judge: Judge | None, promise: Promise | None) -> bytes | None:
        """The response, or None once a stream has been sent to its end. Without a judge, a node has one."""
        job, retries = self._job, 0
        while True:
            ended = await self._attempts.run(job, self._ask, self._attempt, ahead=retries > 0)
            if judge:
                await self._recover_held_text(ended)
            try:
                cut = await self._verify(judge, promise, ended) if judge and promise else set()
                break
            except GatewayError as error:
                hopeless = error.code is not Code.OUTPUT_VIOLATES_SCHEMA or self._client_has_events
                greedy = job.body.get("temperature") == 0  # it would run out of tokens in the same way
                hopeless = hopeless or (greedy and all(ended.finishes.values()))
                if hopeless or retries == OUTPUT_RETRIES or not self._attempts.may_retry():
                    raise
            assert promise is not None
            promise.narrow()
            retries, self._tried = retries + 1, False
            job.body["seed"] = ((job.body.get("seed") or 0) + 1) % 2**31
            self._metrics.retries.labels(job.record.model, "output").inc()
        if ended.plain is not None and not cut:
            return ended.plain
        closing = self._dialect.ending(ended.closing, job.body, ended.carried, cut)
        if ended.plain is not None:
            return orjson.dumps(closing if len(closing) > 1 else closing[0])
        if self._send is None:
            return orjson.dumps(self._dialect.assemble(self._events(), closing, job.body))
        self._send(b"".join(map(self._dialect.encode, closing)) + self._dialect.terminator)
        return None

    @property
    def _client_has_events(self) -> bool:
        return self._send is not None and self._transcript.size > 0

    async def _attempt(self, backend: Backend) -> Ended:
        record, again = self._job.record, self._tried
        record.attempts += 1
        self._tried = True
        if self._client_has_events:
            ended = await self._resume(backend)
        else:
            if again:
                self._metrics.retries.labels(record.model, "backend").inc()
            self._transcript = Spool()
            ended = await self._stream(backend, self._job.body, self._deliver)
        record.usage = ended.usage
        return ended

    async def _resume(self, backend: Backend) -> Ended:
        """Plain text continues from a prefill. The rest is replayed, and checked against what was sent."""
        dialect, body, sent = self._dialect, self._job.body, self._events()
        choice = self._choices(sent)[0]
        plain = choice.is_plain and self._reading.slots == 1 and not self._reading.constraints
        if plain and choice.text and (continued := dialect.continued(body, choice.text)):
            size, prefilled = self._transcript.size, await self._count(choice, backend)
            if prefilled < len(choice.fragments):
                # As a prefill, the text would merge into tokens that the model never wrote.
                with contextlib.suppress(Diverged):
                    return await self._replay(backend, sent)
            try:
                return await self._prefill(backend, continued, sent, choice, prefilled)
            except GatewayError as error:
                # Some templates take no prefill, and a prefill may fill the context.
                if error.status != 400 or self._transcript.size != size:
                    raise
        try:
            return await self._replay(backend, sent)
        except Diverged:
            message = "the backend failed in mid-answer, and a replay did not repeat what had been sent"
            raise GatewayError(Code.BACKEND_FAILED, message) from None

    async def _replay(self, backend: Backend, sent: list[Json]) -> Ended:
        self._metrics.resumes.labels(self._job.record.model, "replay").inc()
        return await self._stream(
            backend, self._job.body, self._deliver, Splice(self._dialect, sent, replay=True)
        )

    async def _prefill(
        self, backend: Backend, body: Json, sent: list[Json], choice: Choice, prefilled: int
    ) -> Ended:
        carried = Carried(choice.text, max(prefilled, len(choice.fragments)), prefilled)
        limit = self._dialect.max_tokens(body)
        spent = limit is not None and carried.generated >= limit
        if limit is not None:
            body |= {
                key: max(limit - carried.generated, 1) for key in self._dialect.limit_keys if key in body
            }
            carried = Carried(choice.text, min(carried.generated, limit - 1), prefilled)
        self._metrics.resumes.labels(self._job.record.model, "prefill").inc()
        splice = Splice(self._dialect, sent, replay=False, mute=spent)
        return await self._stream(backend, body, self._deliver, splice, carried)

    async def _stream(
        self,
        backend: Backend,
        body: Json,
        deliver: Callable[[bytes], None],
        splice: Splice | None = None,
        carried: Carried = Carried(),  # noqa: B008 (frozen)
    ) -> Ended:
        dialect, limit = self._dialect, self._attempts.settings.limits.answer
        relay = Relay(dialect, deliver, limit, splice, self._reading.constraints.must_call)
        # Text that is held back for a stop string can be recovered for one choice only.
        unstreamed = self._send is None and self._reading.slots > 1 and body.get(dialect.stop_key)
        request = "POST", dialect.path, orjson.dumps(body if unstreamed else dialect.for_backend(body))
        exchange = await self._attempts.exchange(self._job, backend, request, relay.feed, lambda: relay.heard)
        first, closing, plain = relay.first or {}, relay.closing, None
        if not exchange.streamed:
            if self._send:
                raise GatewayError(Code.BACKEND_FAILED, "the backend did not answer with a stream")
            plain = exchange.body
            first = decode_answer(plain)
            closing = first if isinstance(first, list) else [first]
        finishes = dialect.finishes(closing, body, backend.props.n_ctx)
        if len(finishes) < self._reading.slots and plain is None:
            raise Cut("the stream stopped before its last event")
        if splice and not splice.caught_up:
            raise Diverged
        usage = dialect.usage(first, closing)
        if carried.text:
            prompt = max(usage.prompt - carried.prefilled, 0)
            usage = Usage(prompt, min(usage.cached, prompt), usage.generated + carried.generated)
        return Ended(closing, finishes, usage, carried, backend.props.legacy, plain)

    def _deliver(self, events: bytes) -> None:
        if not self._transcript.size and self._job.record.first_token is None:
            self._job.record.first_token = time.monotonic() - self._job.record.arrived
        if self._send:
            self._send(events)
        self._transcript.add(events)

    async def _recover_held_text(self, ended: Ended) -> None:
        """llama-server holds back what might begin a stop string, and loses it if generation ends there.

        A replay without the stop strings says what it was. Old builds lose it at a natural end too.
        """
        dialect, body = self._dialect, self._job.body
        stops = body.get(dialect.stop_key)
        if not stops or ended.plain or self._reading.slots > 1 or not (ended.finishes.get(0) or ended.legacy):
            return
        sent = self._events()
        choice = self._choices(sent)[0]
        generated = ended.usage.generated - (not ended.finishes.get(0))  # the end token has no text
        if not choice.is_plain or self._reading.constraints.must_call or generated <= len(choice.fragments):
            return
        tail: list[bytes] = []
        unstopped: Json = (
            body | {dialect.stop_key: []} | dict.fromkeys(dialect.limit_keys, ended.usage.generated)
        )

        async def replay(backend: Backend) -> None:
            tail.clear()
            if generated > await self._count(choice, backend):
                await self._stream(backend, unstopped, tail.append, Splice(dialect, sent, replay=True))

        with contextlib.suppress(Diverged):
            await self._attempts.run(self._job, self._ask, replay, ahead=True)
            text = self._choices(sse.decode_all(b"".join(tail)))[0].text
            if text and not any(stop in choice.text + text for stop in stops):
                self._deliver(b"".join(tail))

    async def _verify(self, judge: Judge, promise: Promise, ended: Ended) -> set[int]:
        """The choices that must be reported as cut."""
        if not self._reading.constraints:
            return set()
        choices = self._choices([*self._events(), *ended.closing])
        stops = bool(self._job.body.get(self._dialect.stop_key))
        return {
            index
            for index, cut in ended.finishes.items()
            if await judge.verify(promise, choices[index], cut, self._reading.prefill, stops)
        }

    async def _count(self, choice: Choice, backend: Backend) -> int:
        async def ask(path: str, body: Json) -> Json:
            return await self._attempts.ask(self._job, path, body, backend)

        return await count_tokens(choice.text, ask, special=False)

    def _events(self) -> list[Json]:
        try:
            return [event for block in self._transcript.blocks() for event in sse.decode_all(block)]
        except ValueError:
            raise GatewayError(Code.BACKEND_FAILED, "the backend sent a broken event") from None

    def _choices(self, events: list[Json]) -> dict[int, Choice]:
        return gather(piece for event in events for piece in self._dialect.pieces(event))
