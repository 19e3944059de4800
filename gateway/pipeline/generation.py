"""One answer, over as many backends as it takes."""

import contextlib
from functools import partial

import orjson

from gateway.core.errors import GatewayError
from gateway.core.usage import Usage
from gateway.dialects.base import Generative
from gateway.pipeline.attempt import Attempt, Ending
from gateway.pipeline.exchange import ask
from gateway.pipeline.failover import Failover
from gateway.pipeline.job import Job
from gateway.pipeline.resume import Resume
from gateway.pipeline.transcript import Transcript
from gateway.policy.retry import Action
from gateway.telemetry.observer import Incident
from gateway.upstream.backend import Backend
from gateway.upstream.http import TransportError


class Generation:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.request.dialect, Generative)
        self.job, self.dialect = job, job.request.dialect
        self._send = job.send and self.dialect.mending(job.reading.body, job.send)
        self.transcript = Transcript(job, self.dialect, self._send)
        self.ending: Ending | None = None
        self.cut: set[int] = set()  # the choices that the backend calls finished, and are not

    async def run(self, failover: Failover, ahead: bool) -> None:
        job = self.job
        try:
            self.ending = await failover.run(job, job.demand, self._attempt, ahead, self._count_prompt)
        except BaseException:
            if self.transcript.begun:
                job.observation.used(Usage(generated=self.transcript.tokens()))
            raise

    def end(self) -> bytes:
        """The response, or nothing once the stream has been sent to its end."""
        body, dialect, ending = self.job.body, self.dialect, self.ending
        assert ending is not None
        if ending.plain is not None and not self.cut:
            return ending.plain
        closing = dialect.ending(ending.closing, body, ending.carried, self.cut)
        if ending.plain is not None:
            return orjson.dumps(closing if len(closing) > 1 else closing[0])
        if self._send is None:
            return orjson.dumps(dialect.assemble(self.transcript.events(), closing, self.job.reading.body))
        self._send(b"".join(map(dialect.encode, closing)) + dialect.terminator)
        return b""

    async def _attempt(self, backend: Backend, action: Action) -> Ending:
        job, attempt = self.job, Attempt(self.job, self.dialect, backend)
        job.observation.attempted()
        if action is Action.RETRY:
            job.observation.incident(Incident("retry", "backend"))
            job.observation.used(Usage(generated=self.transcript.tokens()))
            self.transcript = Transcript(job, self.dialect, self._send)
        if action is Action.RESUME:
            ending = await Resume(attempt, self.transcript).run()
        else:
            ending = await attempt.begin(self.transcript)
        job.observation.used(ending.usage, backend.capabilities.n_ctx)
        return ending

    async def _count_prompt(self, backend: Backend) -> None:
        """A backend reports usage only at the end, which an abandoned answer never reaches."""
        job, prompts = self.job, self.job.reading.prompts
        if self.transcript.begun:
            with contextlib.suppress(GatewayError, TransportError):
                counts = [
                    await self.dialect.count(job.body, each, partial(ask, job, backend)) for each in prompts
                ]
                job.observation.count(Usage(prompt=sum(counts)))
