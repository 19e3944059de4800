"""What a request holds while it is answered: a part of its key's budget, and memory for a plain answer."""

from collections.abc import Awaitable

from gateway.core.errors import Code, GatewayError
from gateway.core.share import Share
from gateway.dialects.base import Generative
from gateway.accounts.budgets import CLAIM
from gateway.accounts.budgets import Claim
from gateway.request.leasing import metering
from gateway.request.job import Job
from gateway.pipeline.pipeline import Phase

UNKNOWN_CONTEXT = 2**17  # of a model that this front has not had an answer from


class NoRoom(GatewayError):
    """The gateway lacks memory for an answer, so another backend would not help."""


class Accounting:
    def __init__(self) -> None:
        self._answers = Share(0)
        self.contexts: dict[str, int] = {}  # on a front, by model

    def around(self, answer: Phase) -> Phase:
        async def run(job: Job) -> None:
            sender, claim, held = job.request.sender, CLAIM.get(), 0

            def hold(size: int) -> None:
                nonlocal held
                self._answers.size = job.settings.limits.bodies
                if not self._answers.try_take(sender.key, size, held):
                    message = "too many large answers are in flight (`limits.bodies`); send the request again"
                    raise NoRoom(Code.QUEUE_FULL, message, retry_after=1)
                held = size

            job.hold = hold
            if sender.relayed:
                job.observation.keep_for_front(sender)
            try:
                if claim:
                    await self._reserve(job, claim)
                if waiting := answer(job):
                    await waiting
            finally:
                job.hold = None
                if claim:
                    claim.release()
                if held:
                    self._answers.give_back(sender.key, held)
                if sender.relayed:
                    job.observation.keep_for_front(sender)
                    metering.tell_front(job)

        def phase(job: Job) -> Awaitable[None] | None:
            return run(job) if job.reading.slots else answer(job)

        return phase

    async def _reserve(self, job: Job, claim: Claim) -> None:
        job.observation.waiting()
        try:
            await claim.reserve(self._most_tokens(job), job.settings.timeouts.queue)
        finally:
            job.observation.waited(0)

    def _most_tokens(self, job: Job) -> int:
        reading, dialect = job.reading, job.request.dialect
        known = self.contexts.get(job.model.name) if job.settings.is_front else job.capabilities.n_ctx
        context, choices = known or UNKNOWN_CONTEXT, reading.slots // len(reading.prompts)
        most = min(dialect.max_tokens(job.body) or context, context) if isinstance(dialect, Generative) else 0
        unknown = reading.media or "input_prefix" in job.body
        sizes = (context if unknown else each.size for each in reading.prompts)
        return sum(min(size + most * choices, context * choices) for size in sizes)
