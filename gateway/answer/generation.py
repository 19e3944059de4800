"""One answer, over as many backends as it takes."""

import orjson

from gateway.core.usage import Usage
from gateway.dialects.answer import Choice
from gateway.dialects.base import Generative
from gateway.dialects.choices import restate_cached
from gateway.fleet.base import Lease
from gateway.request.leasing import metering
from gateway.answer.attempt import Attempt
from gateway.answer.attempt import Ending
from gateway.request.leasing.failover import Failover
from gateway.request.job import Job
from gateway.answer.resume import Resume
from gateway.answer.transcript import Transcript
from gateway.answer.transcript import choices
from gateway.request.leasing.retry import Action
from gateway.checks.grammars import Grammars
from gateway.promptcache.manager import Turn
from gateway.telemetry.observer import Incident
from gateway.wire import sse


class Generation:
    def __init__(self, job: Job, failover: Failover, grammars: Grammars) -> None:
        assert isinstance(job.request.dialect, Generative)
        self.job, self.dialect, self.failover, self._grammars = job, job.request.dialect, failover, grammars
        self.transcript = Transcript(job)
        self.ending: Ending | None = None
        self.turn: Turn | None = None  # of the attempt that read the prompt
        self.cut: set[int] = set()  # the choices that the backend calls finished, and are not

    async def run(self, ahead: bool) -> None:
        """A second run drops what was held back, and goes on from the rest with the job's present body."""
        job = self.job
        try:
            self.ending = await self.failover.run(job, job.demand, self._attempt, ahead)
        except BaseException:
            if self.transcript.begun or self.transcript.opening:
                job.observation.used(self.transcript.so_far())
            raise

    def said(self) -> dict[int, Choice]:
        assert self.ending is not None
        return choices(self.dialect, [*self.transcript.events(), *self.ending.held, *self.ending.closing])

    def end(self) -> bytes:
        """The response, or nothing once the stream has been sent to its end."""
        job, dialect, ending = self.job, self.dialect, self.ending
        assert ending is not None
        if ending.plain is not None and not self.cut:
            return ending.plain
        closing = dialect.ending(ending.closing, job.body, ending.carried, self.cut)
        if ending.plain is not None:
            return orjson.dumps(closing if len(closing) > 1 else closing[0])
        if job.send is None:
            return orjson.dumps(
                dialect.assemble([*self.transcript.events(), *ending.held], closing, job.body)
            )
        record = job.observation.record
        if job.request.sender.relayed and record.usage and record.total[:3] != record.usage[:3]:
            closing[-1][metering.FIELD] = [*record.total]
        job.send(b"".join(map(sse.encode, (*ending.held, *closing))) + dialect.terminator)
        return b""

    async def _attempt(self, lease: Lease, action: Action) -> Ending:
        job, backend = self.job, lease.backend
        opening = self.transcript.opening if action in (Action.CONTINUE, Action.RESUME) else None
        if not opening:
            self.turn = lease.turn
        job.observation.attempted()
        if action is Action.RETRY:
            job.observation.incident(Incident("retry", "backend"))
            job.observation.used(self.transcript.so_far())
            self.transcript = Transcript(job)
        attempt = Attempt(job, self.dialect, backend, self.transcript, lease.fields)
        if action is Action.RESUME or self.transcript.begun:
            ending = await Resume(attempt, self._grammars, action is Action.RESUME).run()
        else:
            ending = await attempt.begin()
        usage = job.measured = ending.usage
        if opening and job.reading.slots == 1:  # what it found cached this time was its own work
            usage = usage._replace(cached=opening.cached)
            restate_cached(ending.closing, opening.cached, usage.prompt + ending.carried.prefilled)
        job.observation.used(usage, backend.capabilities.n_ctx)
        if total := ending.closing[-1].pop(metering.FIELD, None):
            job.observation.count(Usage(*total))
        return ending
