"""One answer, over as many backends as it takes: forward, resume, verify, end."""

import random

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.dialects.base import Generative, Reading
from gateway.pipeline.attempts import Attempts
from gateway.pipeline.job import Job
from gateway.pipeline.leg import Ended, Leg
from gateway.pipeline.resume import Resume, held_text
from gateway.pipeline.transcript import Transcript, choices
from gateway.policy.entities import Ask
from gateway.preflight.constraints import Judge, Promise
from gateway.telemetry.metrics import Metrics
from gateway.upstream.backend import Backend

OUTPUT_RETRIES = 2
_RANDOM_SEEDS = (None, -1, 2**32 - 1)


class Generation:
    def __init__(self, job: Job, reading: Reading, ask: Ask, attempts: Attempts, metrics: Metrics) -> None:
        assert isinstance(job.dialect, Generative)
        self._job, self._dialect, self._reading, self._ask = job, job.dialect, reading, ask
        self._attempts, self._metrics = attempts, metrics
        self._transcript = Transcript(job)
        self._tried = False
        # A replay can repeat an answer only if it has the same seed.
        if job.body.get("seed") in _RANDOM_SEEDS and reading.slots == 1:
            job.body["seed"] = random.getrandbits(31)

    async def run(self, judge: Judge | None, promise: Promise | None) -> bytes | None:
        """The response, or None once a stream has been sent to its end. Without a judge, a node has one."""
        job, retries = self._job, 0
        while True:
            ended = await self._attempts.run(job, self._ask, self._attempt, ahead=retries > 0)
            if judge and job.body.get(self._dialect.stop_key):
                await self._recover_held_text(ended)
            try:
                cut = await self._verify(judge, promise, ended) if judge and promise else set()
                return self._end(ended, cut)
            except GatewayError as error:
                hopeless = error.code is not Code.OUTPUT_VIOLATES_SCHEMA or self._transcript.seen
                greedy = job.body.get("temperature") == 0  # it would run out of tokens in the same way
                hopeless = hopeless or (greedy and all(ended.finishes.values()))
                if hopeless or retries == OUTPUT_RETRIES or not self._attempts.may_retry():
                    raise
            assert promise is not None
            promise.narrow()
            retries, self._tried, self._transcript = retries + 1, False, Transcript(job)
            job.body["seed"] = ((job.body.get("seed") or 0) + 1) % 2**31
            self._metrics.retries.labels(job.record.model, "output").inc()

    async def _attempt(self, backend: Backend) -> Ended:
        record, leg = self._job.record, self._leg(backend)
        record.attempts += 1
        if self._transcript.seen:
            ended = await Resume(leg, self._transcript, self._metrics).run()
        else:
            if self._tried:
                self._metrics.retries.labels(record.model, "backend").inc()
                self._transcript = Transcript(self._job)
            self._tried = True
            ended = await leg.begin(self._transcript.deliver)
        record.usage = ended.usage
        return ended

    def _leg(self, backend: Backend) -> Leg:
        return Leg(self._job, self._dialect, self._reading, self._attempts, backend)

    async def _recover_held_text(self, ended: Ended) -> None:
        if not ended.may_hold_text or self._reading.slots > 1 or self._reading.constraints.must_call:
            return
        sent = self._transcript.events()
        choice = choices(self._dialect, sent)[0]
        if not choice.is_plain or ended.tokens_with_text <= len(choice.fragments):
            return
        events = await self._attempts.run(
            self._job,
            self._ask,
            lambda backend: held_text(self._leg(backend), sent, choice, ended),
            ahead=True,
        )
        if events:
            self._transcript.deliver(events)

    async def _verify(self, judge: Judge, promise: Promise, ended: Ended) -> set[int]:
        """The choices that must be reported as cut."""
        if not self._reading.constraints:
            return set()
        said = choices(self._dialect, [*self._transcript.events(), *ended.closing])
        stops = bool(self._job.body.get(self._dialect.stop_key))
        return {
            index
            for index, cut in ended.finishes.items()
            if await judge.verify(promise, said[index], cut, self._reading.prefill, stops)
        }

    def _end(self, ended: Ended, cut: set[int]) -> bytes | None:
        job, dialect = self._job, self._dialect
        if ended.plain is not None and not cut:
            return ended.plain
        closing = dialect.ending(ended.closing, job.body, ended.carried, cut)
        if ended.plain is not None:
            return orjson.dumps(closing if len(closing) > 1 else closing[0])
        if job.send is None:
            return orjson.dumps(dialect.assemble(self._transcript.events(), closing, job.body))
        job.send(b"".join(map(dialect.encode, closing)) + dialect.terminator)
        return None
