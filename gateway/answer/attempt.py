"""One backend's part of an answer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import orjson

from gateway.core.edits import without
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried
from gateway.dialects.base import Generative, count_tokens
from gateway.request.leasing.channel import ask
from gateway.request.leasing.channel import decode_answer
from gateway.request.leasing.channel import exchange
from gateway.answer.holding import holding_for
from gateway.request.job import Job
from gateway.answer.progress import Progress
from gateway.answer.progress import Reader
from gateway.answer.relay import Gatherer
from gateway.answer.relay import Relay
from gateway.answer.splice import Diverged
from gateway.answer.splice import Splice
from gateway.answer.stopper import Stopped
from gateway.answer.stopper import Stopper
from gateway.answer.transcript import Transcript
from gateway.answer.transcript import choices
from gateway.backend.backend import Backend
from gateway.backend.http import TransportError

_NOTHING = Carried()
SHORT_PROMPT = 2048  # bytes


class Ending(NamedTuple):
    """How a backend ended the answer."""

    closing: list[Json]  # its last events, which are not sent until it is verified
    finishes: dict[int, bool]  # whether each choice was cut
    usage: Usage
    held: Sequence[Json] = ()  # the events before those that are not sent either
    carried: Carried = _NOTHING
    unflushed: tuple[int, ...] = ()  # the choices that may have lost the start of a stop string
    plain: bytes | None = None  # the whole response, if the backend did not stream


@dataclass(slots=True)
class Attempt:
    job: Job
    dialect: Generative
    backend: Backend
    transcript: Transcript
    fields: Json  # of its lease

    def begin(self) -> Awaitable[Ending]:
        """The answer from its start. The backend streams wherever it can: only then does it see a hang-up."""
        job, dialect, body = self.job, self.dialect, self.job.body
        if job.send or body.get("stop_sequences"):
            return self.stream(body)
        # A plain answer keeps the start of a stop string, which a replay of several choices may not find.
        if dialect.needs_plain(body) or (job.reading.slots > 1 and body.get("stop")):
            return self._plain()
        return self._gather()

    async def stream(self, body: Json, splice: Splice | None = None, carried: Carried = _NOTHING) -> Ending:
        relay = self._relay(splice)
        with contextlib.suppress(Stopped):
            await self._send(body | {"timings_per_token": True} if self._sequences else body, relay)
        ending = self._ending(body, relay, carried)
        if splice and not splice.caught_up:
            raise Diverged
        return ending

    async def count(self, text: str) -> int:
        """The tokens of an answer's text, as this backend would read it in a prompt."""
        return await count_tokens(text, partial(ask, self.job, self.backend), special=False) if text else 0

    @property
    def _sequences(self) -> list[str] | None:
        job = self.job
        return job.body.get("stop_sequences") if self.dialect.templated and job.reading.slots == 1 else None

    async def _plain(self) -> Ending:
        dialect, job = self.dialect, self.job
        body = without(job.body, "response_fields") | self.fields | {"stream": False}
        response = (
            await exchange(job, self.backend, "POST", dialect.path_for(body), orjson.dumps(body))
        ).body
        answer = decode_answer(response)
        closing = answer if isinstance(answer, list) else [answer]
        if not (finishes := dialect.finishes(closing)):
            raise TransportError("the backend's answer does not say how it ended")
        if "choices" in answer and len(finishes) > 1:
            await self._complete_usage(answer, finishes)
            response = orjson.dumps(answer)
        elif "choices" not in answer and job.body.get("response_fields"):
            response = orjson.dumps(dialect.assemble([], closing, job.body))
        usage = dialect.usage(closing, job.reading.slots // len(job.reading.prompts))
        return Ending(closing, finishes, usage, plain=response)

    async def _complete_usage(self, answer: Json, finishes: dict[int, bool]) -> None:
        """llama-server's plain answer counts only its first prompt, and on older builds its first choice."""
        job, dialect, said = self.job, self.dialect, choices(self.dialect, [answer])
        prompt, _, generated, *_ = dialect.usage([answer])
        if others := job.reading.prompts[1:]:
            prompt += await dialect.count_all(job.body, others, partial(ask, job, self.backend))
        first_alone = generated == (answer.get("timings") or {}).get("predicted_n")
        for index in sorted(finishes)[1:] if first_alone else ():
            choice, limit = said[index], dialect.max_tokens(job.body)
            text = (
                choice.reasoning + choice.text + "".join(call.name + call.arguments for call in choice.calls)
            )
            generated += limit if limit and finishes[index] else await self.count(text) + 1  # which ended it
        sums = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        answer["usage"] = (answer.get("usage") or {}) | sums

    async def _gather(self) -> Ending:
        job = self.job
        gatherer = Gatherer(
            self.dialect, self.transcript.expect, job.settings.limits.answer, job.reading.slots, job.hold
        )
        holding = holding_for(job.reading, job.body)
        try:
            await self._send(job.body, gatherer)
        except asyncio.CancelledError:
            if job.lease and job.lease.paused_for:
                with contextlib.suppress(GatewayError, TransportError):  # then it begins again
                    self.transcript.adopt(gatherer.read(holding))
            raise
        self.transcript.adopt(gatherer.read(holding))
        return self._ending(job.body, gatherer, _NOTHING)

    def _send(self, body: Json, reader: Reader) -> Awaitable[object]:
        job, transcript = self.job, self.transcript
        sent = self.dialect.for_backend(body) | self.fields
        if _needs_progress(job) and not job.settings.is_front:
            sent["return_progress"], tell = True, None if transcript.opening else transcript.open
            reader = Progress(
                reader, tell, len(job.reading.prompts), job.reading.slots, transcript.shows_progress
            )
        return exchange(job, self.backend, "POST", self.dialect.path_for(body), orjson.dumps(sent), reader)

    def _ending(self, body: Json, reader: Relay | Gatherer, carried: Carried) -> Ending:
        finishes = self.dialect.finishes(reader.closing)
        if len(finishes) < self.job.reading.slots:
            raise TransportError("the stream stopped before its last event")
        usage = self.dialect.usage(reader.closing, self.job.reading.slots // len(self.job.reading.prompts))
        if carried.text:
            if opening := self.transcript.opening:  # a template may have put more around the prefill
                carried = replace(carried, prefilled=usage.prompt - opening.prompt)
            prompt = max(usage.prompt - carried.prefilled, 0)
            usage = Usage(prompt, min(usage.cached, prompt), usage.generated + carried.generated)
        unflushed = tuple(index for index, cut in finishes.items() if cut and body.get("stop"))
        return Ending(reader.closing, finishes, usage, reader.held, carried, unflushed)

    def _relay(self, splice: Splice | None = None) -> Relay:
        job, transcript, sequences = self.job, self.transcript, self._sequences
        holding, stopper = holding_for(job.reading, job.body), Stopper(sequences) if sequences else None
        limit = job.settings.limits.answer
        return Relay(self.dialect, transcript.deliver, limit, splice, holding, stopper, transcript.expect)


def _needs_progress(job: Job) -> bool:
    """Its two events would add a tenth to a short request's cost. That prompt is tokenized if need be."""
    reading = job.reading
    short = reading.slots == 1 and reading.prompts[0].size <= SHORT_PROMPT and not reading.media
    return not short or job.growth > 0 or "input_prefix" in job.body or "return_progress" in job.body
