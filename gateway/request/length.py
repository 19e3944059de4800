"""Whether a prompt fits the context. It is counted only when a bound from its bytes cannot tell."""

import sys
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial

import orjson

from gateway.checks.context import overflow
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.base import Dialect, Generative, Prompt
from gateway.dialects.chat import Chat
from gateway.dialects.conversation import MAX_MESSAGES, media_of
from gateway.request.admission import prepare_body
from gateway.request.admission import prepared
from gateway.request.chores import Chores
from gateway.request.leasing.failover import Failover
from gateway.request.images import ImageCounts
from gateway.request.job import Job
from gateway.pipeline.pipeline import Phase
from gateway.fleet.prefix import marks
from gateway.request.counting import Measure
from gateway.request.counting import PromptCounts
from gateway.request.rendering import LEAST_BYTES
from gateway.request.rendering import loops


class Length:
    def __init__(self, failover: Failover, chores: Chores) -> None:
        self._failover, self._chores = failover, chores
        self._counts, self._images = PromptCounts(), ImageCounts()

    def count(self, job: Job) -> Awaitable[None] | None:
        """Finds the replicas that the request fits. Raises `context_length_exceeded` if there is none."""
        bounds = [self._bound(job, prompt) for prompt in job.reading.prompts]
        if None in bounds:
            return self._count(job)
        job.tokens = sum(filter(None, bounds))
        return None

    async def _count(self, job: Job) -> None:
        reading, reserve = job.reading, _reserve(job)
        if reading.media and _has_media(job) and not (_must_count_media(job) or _too_many_messages(job)):
            sizes = [job.capabilities.n_ctx - reserve]  # the backend will refuse it if need be
        else:
            sizes = await self._sizes(job)
        needed = max(sizes, default=0) + reserve
        if small := [address for address, each in job.replicas.items() if each.n_ctx < needed]:
            job.unfit = job.unfit.union(small)
        job.tokens = sum(sizes)

    async def report(self, job: Job) -> None:
        """Answers a request for a count, which may exceed the context."""
        tokens, _ = await self._measure(job, Chat(), sys.maxsize).count(job.body, Prompt("messages", 0))
        job.response = orjson.dumps({"input_tokens": tokens})

    def learning(self, answer: Phase) -> Phase:
        """Learns from an answer what its prompt really took, or from a refusal a limit that was hidden."""

        async def run(job: Job) -> None:
            try:
                if waiting := answer(job):
                    await waiting
            except GatewayError as error:
                raise _reworded(job, error) if error.details.get("untranslated") else error from None
            usage, reading = job.observation.record.usage, job.reading
            if usage and reading.prompts and reading.prompts[0].templated and not reading.media:
                self._counts.note(job.model.identity, job.prefix, usage.prompt)

        return run

    def _measure(self, job: Job, dialect: Dialect, most: int) -> Measure:
        ask, overflows_at = partial(self._ask, job), job.capabilities.overflows_at
        if not (job.reading.media and dialect.templated):
            return Measure(dialect, most, ask)
        settings = job.model.settings
        identity = repr((job.model.identity, settings.mmproj, settings.args, job.owner))
        count = partial(self._images.count, identity=identity, overflows_at=overflows_at, ask=ask)
        return Measure(dialect, most, ask, count)

    async def _ask(self, job: Job, path: str, body: Json) -> Json:
        return await self._chores.run(job, body, partial(self._failover.ask, job, path, body))

    async def _sizes(self, job: Job) -> list[int]:
        """An upper bound of each prompt's tokens."""
        most = job.capabilities.n_ctx - _reserve(job)
        measure = self._measure(job, job.request.dialect, most)
        try:
            return [await self._size(job, measure, prompt) for prompt in job.reading.prompts]
        except GatewayError as error:
            truncates = job.model.settings.overflow == "truncate"
            if not (
                error.code in (Code.CONTEXT_LENGTH_EXCEEDED, Code.REQUEST_TOO_LARGE)
                and truncates
                and await _truncate(job, measure, most)
            ):
                raise
        return [await self._size(job, measure, job.reading.prompts[0])]

    def _bound(self, job: Job, prompt: Prompt) -> int | None:
        """The most tokens that it can have, if that is as good as a count on every replica."""
        if job.reading.media or _too_many_messages(job):
            return None
        known, bound = self._counts.bound(job.model.identity, job.prefix)
        bound = min(prompt.size, bound or prompt.size)
        if prompt.templated and bound - known > LEAST_BYTES and loops(job.body).are_too_many:
            return None
        most = bound + (job.capabilities.template_bytes if prompt.templated else 0) + _reserve(job)
        for each in job.replicas.values():
            # Where slots share a cache, a loose bound keeps others waiting.
            if most > each.n_ctx or (each.shared_kv and bound - known > each.n_ctx // (2 * each.slots)):
                return None
        return bound

    async def _size(self, job: Job, measure: Measure, prompt: Prompt) -> int:
        if (bound := self._bound(job, prompt)) is not None:
            return bound
        widest, reserve = job.capabilities, _reserve(job)
        tokens, estimated = await measure.count(job.body, prompt)
        if tokens + reserve > widest.n_ctx:
            raise overflow(job.model.name, prompt.param, tokens, widest, widest.n_ctx - reserve, estimated)
        return tokens


def _reserve(job: Job) -> int:
    """A prompt for generation must leave room for one token."""
    return isinstance(job.request.dialect, Generative)


def _too_many_messages(job: Job) -> bool:
    return job.request.dialect.templated and len(job.body["messages"]) > MAX_MESSAGES


def _has_media(job: Job) -> bool:
    """After the history was repaired."""
    return not job.request.dialect.templated or any(map(media_of, job.body["messages"]))


def _must_count_media(job: Job) -> bool:
    """That takes a slot for a moment, so it is done only where more than a refusal depends on it."""
    widest = job.capabilities
    if not (job.request.dialect.templated and widest.vision):
        return False
    unequal = any(each.n_ctx < widest.n_ctx for each in job.replicas.values())
    return unequal or widest.shared_kv or job.model.settings.overflow == "truncate"


async def _truncate(job: Job, measure: Measure, most: int) -> bool:
    """Drops the oldest turns, if there are any to drop."""
    dialect = job.request.dialect
    if not isinstance(dialect, Generative):
        return False
    room = min(dialect.max_tokens(job.body) or most, most // 4)
    turns = await measure.turns_to_drop(job.reading.body, partial(prepared, job), room)
    if not turns or (shorter := dialect.shortened(job.reading.body, turns)) is None:
        return False
    job.reading = dialect.read(shorter)
    job.prefix = marks(job.reading.parts, job.owner)
    job.headers["X-Gateway-Truncated-Turns"] = str(turns)
    prepare_body(job)
    return True


def _reworded(job: Job, error: GatewayError) -> GatewayError:
    """The backend's own refusal in our words. For media, or a hidden limit, it is all there is."""
    limits, n_ctx, model = job.capabilities, error.details["n_ctx"], job.model
    if n_ctx and n_ctx < limits.n_ctx:
        limits = replace(limits, n_ctx=n_ctx)
        if not _reserve(job) and len(model.settings.urls) == 1:
            model.learn(model.settings.urls[0], limits)  # its physical batch, which no route reports
    longest = max(job.reading.prompts, key=lambda prompt: prompt.size, default=None)
    param = longest.param if longest else "prompt"
    return overflow(model.name, param, error.details["n_prompt_tokens"], limits, limits.n_ctx - _reserve(job))
