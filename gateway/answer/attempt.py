"""One backend's part of an answer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import orjson

from gateway.answer.commands import Ask, Generate
from gateway.answer.holding import holding_for
from gateway.answer.progress import PromptProgress
from gateway.answer.relay import Gatherer, Relay
from gateway.answer.splice import Diverged, Splice
from gateway.answer.stopper import Stopped, Stopper
from gateway.answer.transcript import Transcript, choices
from gateway.backend.http import TransportError
from gateway.core.edits import without
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried
from gateway.dialects.base import Generative, count_tokens
from gateway.fleet.base import Lease
from gateway.request.leasing.channel import Reader, decode_answer
from gateway.request.stages import Prepared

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
    """Asks one leased backend for the answer, or for the rest of it."""

    request: Prepared
    dialect: Generative
    lease: Lease
    transcript: Transcript

    def begin(self) -> Awaitable[Ending]:
        """The answer from its start. The backend streams wherever it can: only then does it see a hang-up."""
        request, dialect, body = self.request, self.dialect, self.request.body
        if request.reply.send or body.get("stop_sequences"):
            return self.stream(body)
        # A plain answer keeps the start of a stop string, which a replay of several choices may not find.
        if dialect.needs_plain(body) or (request.reading.slots > 1 and body.get("stop")):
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
        return await count_tokens(text, Ask, special=False) if text else 0

    @property
    def _sequences(self) -> list[str] | None:
        request = self.request
        return (
            request.body.get("stop_sequences")
            if self.dialect.templated and request.reading.slots == 1
            else None
        )

    async def _plain(self) -> Ending:
        dialect, request = self.dialect, self.request
        body = without(request.body, "response_fields") | self.lease.fields | {"stream": False}
        response = await Generate(dialect.path_for(body), body)
        answer = decode_answer(response)
        closing = answer if isinstance(answer, list) else [answer]
        if not (finishes := dialect.finishes(closing)):
            raise TransportError("the backend's answer does not say how it ended")
        if "choices" in answer and len(finishes) > 1:
            await self._complete_usage(answer, finishes)
            response = orjson.dumps(answer)
        elif "choices" not in answer and request.body.get("response_fields"):
            response = orjson.dumps(dialect.assemble([], closing, request.body))
        usage = dialect.usage(closing, request.reading.choices_per_prompt)
        return Ending(closing, finishes, usage, plain=response)

    async def _complete_usage(self, answer: Json, finishes: dict[int, bool]) -> None:
        """llama-server's plain answer counts only its first prompt, and on older builds its first choice."""
        request, dialect, said = self.request, self.dialect, choices(self.dialect, [answer])
        prompt, _, generated, *_ = dialect.usage([answer])
        if others := request.reading.prompts[1:]:
            prompt += await dialect.count_all(request.body, others, Ask)
        first_alone = generated == (answer.get("timings") or {}).get("predicted_n")
        for index in sorted(finishes)[1:] if first_alone else ():
            choice, limit = said[index], dialect.max_tokens(request.body)
            text = (
                choice.reasoning + choice.text + "".join(call.name + call.arguments for call in choice.calls)
            )
            generated += limit if limit and finishes[index] else await self.count(text) + 1  # which ended it
        sums = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        answer["usage"] = (answer.get("usage") or {}) | sums

    async def _gather(self) -> Ending:
        request = self.request
        gatherer = Gatherer(
            self.dialect,
            self.transcript.expect,
            request.settings.limits.answer,
            request.reading.slots,
            request.reply.hold,
        )
        holding = holding_for(request.reading, request.body)
        try:
            await self._send(request.body, gatherer)
        except asyncio.CancelledError:
            if self.lease.paused_for:
                with contextlib.suppress(GatewayError, TransportError):  # then it begins again
                    self.transcript.adopt(gatherer.read(holding))
            raise
        self.transcript.adopt(gatherer.read(holding))
        return self._ending(request.body, gatherer, _NOTHING)

    def _send(self, body: Json, reader: Reader) -> Awaitable[object]:
        request, transcript = self.request, self.transcript
        sent = self.dialect.for_backend(body) | self.lease.fields
        if _needs_progress(request) and not request.settings.is_front:
            sent["return_progress"], tell = True, None if transcript.opening else transcript.open
            reader = PromptProgress(
                reader, tell, len(request.reading.prompts), request.reading.slots, transcript.shows_progress
            )
        return Generate(self.dialect.path_for(body), sent, reader)

    def _ending(self, body: Json, reader: Relay | Gatherer, carried: Carried) -> Ending:
        finishes = self.dialect.finishes(reader.closing)
        if len(finishes) < self.request.reading.slots:
            raise TransportError("the stream stopped before its last event")
        usage = self.dialect.usage(reader.closing, self.request.reading.choices_per_prompt)
        if carried.text:
            if opening := self.transcript.opening:  # a template may have put more around the prefill
                carried = replace(carried, prefilled=usage.prompt - opening.prompt)
            prompt = max(usage.prompt - carried.prefilled, 0)
            usage = Usage(prompt, min(usage.cached, prompt), usage.generated + carried.generated)
        unflushed = tuple(index for index, cut in finishes.items() if cut and body.get("stop"))
        return Ending(reader.closing, finishes, usage, reader.held, carried, unflushed)

    def _relay(self, splice: Splice | None = None) -> Relay:
        request, transcript, sequences = self.request, self.transcript, self._sequences
        holding, stopper = (
            holding_for(request.reading, request.body),
            Stopper(sequences) if sequences else None,
        )
        limit = request.settings.limits.answer
        return Relay(self.dialect, transcript.deliver, limit, splice, holding, stopper, transcript.expect)


def _needs_progress(request: Prepared) -> bool:
    """Its two events would add a tenth to a short request's cost. That prompt is tokenized if need be."""
    reading = request.reading
    short = reading.slots == 1 and reading.prompts[0].size <= SHORT_PROMPT and not reading.media
    return (
        not short or request.growth > 0 or "input_prefix" in request.body or "return_progress" in request.body
    )
