"""One backend's part of an answer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import orjson

from gateway.answer.commands import Ask, Generate
from gateway.answer.holding import Hold, holding_for
from gateway.answer.progress import PromptProgress
from gateway.answer.relay import Filters, Gatherer, Relay
from gateway.answer.screening.cycles import Looping
from gateway.answer.screening.screen import Screen, Unmarked
from gateway.answer.screening.setup import screen_for, watch_for
from gateway.answer.splice import Diverged, Splice
from gateway.answer.stopper import Stopped, Stopper
from gateway.answer.transcript import Transcript, choices
from gateway.backend.errors import Unparsed
from gateway.backend.http import TransportError
from gateway.core.edits import without
from gateway.core.errors import GatewayError
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried
from gateway.dialects.base import Generative, count_tokens
from gateway.fleet.base import Lease
from gateway.request.leasing.channel import Reader, decode_answer
from gateway.request.stages import Prepared

_NOTHING = Carried()
SHORT_PROMPT = 2048  # bytes
Flaw = Looping | Unparsed


class Ending(NamedTuple):
    """How a backend ended the answer."""

    closing: list[Json]  # its last events, which are not sent until it is verified
    finishes: dict[int, bool]  # whether each choice was cut
    usage: Usage
    held: Sequence[Json] = ()  # the events before those that are not sent either
    carried: Carried = _NOTHING
    unflushed: tuple[int, ...] = ()  # the choices that may have lost the start of a stop string
    plain: bytes | None = None  # the whole response, if the backend did not stream
    screen: Screen | None = None  # which may still keep back the end of the text
    flaw: Flaw | None = None  # why it broke off. The closing events then say that it was cut

    @property
    def at_stop_sequence(self) -> bool:
        """Whether a `Stopper` ended the chat."""
        return any("stop_sequence" in each for event in self.closing for each in event.get("choices", ()))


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
        screen = screen_for(request, self._traits, body)
        return self.stream(body) if screen and screen.awaits_text else self._gather(screen)

    async def stream(self, body: Json, splice: Splice | None = None, carried: Carried = _NOTHING) -> Ending:
        transcript, screen, flaw = self.transcript, screen_for(self.request, self._traits, body), None
        if screen and carried.text and not transcript.flowing:
            screen.recall(transcript.events())
        relay = self._relay(screen, splice)
        transcript.spool.on_block = relay.spool.on_block = watch_for(self.request)
        try:
            await self._send(body | {"timings_per_token": True} if self._sequences else body, relay)
        except Stopped:
            pass
        except Unmarked:
            splice = Splice(self.dialect, transcript.events(), replay=bool(splice and splice.replay))
            return await self.stream(body | {"tool_choice": "none"}, splice, carried)
        except (Looping, Unparsed) as broken:
            flaw = broken
        finally:
            transcript.spool.on_block = None
        if splice and not splice.caught_up:
            raise Diverged
        return await self._ending(body, relay, carried, screen, flaw)

    async def count(self, text: str) -> int:
        """The tokens of an answer's text, as this backend would read it in a prompt."""
        return await count_tokens(text, Ask, special=False) if text else 0

    @property
    def _traits(self) -> TemplateTraits:
        return self.lease.backend.capabilities.traits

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

    async def _gather(self, screen: Screen | None) -> Ending:
        request = self.request
        gatherer = Gatherer(
            self.dialect,
            self.transcript.expect,
            request.settings.limits.answer,
            request.reading.slots,
            request.reply.hold,
        )
        holding = holding_for(request.reading, request.body)
        flaw: Flaw | None = None
        gatherer.spool.on_block = watch_for(request)
        try:
            await self._send(request.body, gatherer)
        except Looping as looping:
            flaw = looping
        except asyncio.CancelledError:
            if self.lease.paused_for:
                with contextlib.suppress(GatewayError, TransportError):  # then it begins again
                    gatherer.read(holding, screen)
                    self.transcript.adopt(gatherer.passed)
            raise
        try:
            gatherer.read(holding, screen)
        except Unparsed as unparsed:
            flaw = unparsed
        self.transcript.adopt(gatherer.passed)
        return await self._ending(request.body, gatherer, _NOTHING, screen, flaw)

    def _send(self, body: Json, reader: Reader) -> Awaitable[object]:
        request, transcript = self.request, self.transcript
        sent = self.dialect.for_backend(body) | self.lease.fields
        if _needs_progress(request) and not request.settings.is_front:
            sent["return_progress"], tell = True, None if transcript.opening else transcript.open
            reader = PromptProgress(
                reader, tell, len(request.reading.prompts), request.reading.slots, transcript.shows_progress
            )
        return Generate(self.dialect.path_for(body), sent, reader)

    async def _ending(
        self,
        body: Json,
        reader: Relay | Gatherer,
        carried: Carried,
        screen: Screen | None,
        flaw: Flaw | None,
    ) -> Ending:
        if isinstance(flaw, Unparsed) and not screen:
            raise flaw
        if flaw:
            reader.closing[:] = await self._broken_off(body, carried, flaw)
        finishes = self.dialect.finishes(reader.closing)
        if len(finishes) < self.request.reading.slots:
            raise TransportError("the stream stopped before its last event")
        usage = self.dialect.usage(reader.closing, self.request.reading.choices_per_prompt)
        if carried.text:
            if opening := self.transcript.opening:  # a template may have put more around the prefill
                carried = replace(carried, prefilled=usage.prompt - opening.prompt)
            prompt = max(usage.prompt - carried.prefilled, 0)
            usage = Usage(prompt, min(usage.cached, prompt), usage.generated + carried.generated)
        unflushed = tuple(index for index, cut in finishes.items() if cut and body.get("stop") and not flaw)
        return Ending(reader.closing, finishes, usage, reader.held, carried, unflushed, None, screen, flaw)

    async def _broken_off(self, body: Json, carried: Carried, flaw: Flaw) -> list[Json]:
        """The closing events of a chat whose backend has sent none."""
        transcript, known = self.transcript, self.transcript.opening or Usage()
        prompt, generated = known.prompt, max(transcript.tokens() - carried.generated, 0)
        with contextlib.suppress(GatewayError):  # another server's API cannot count
            if isinstance(flaw, Unparsed):
                said = choices(self.dialect, transcript.events())[0]
                written = await self.count(said.reasoning + said.text + flaw.rest)
                generated = max(generated, written - carried.generated)
            if carried.text or not prompt:
                prompt = await self.dialect.count(body, self.request.reading.prompts[0], Ask)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": generated}
        usage |= {
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": known.cached},
        }
        head = without(next(iter(transcript.events()), {}), "timings")
        finish = {"index": 0, "delta": {}, "finish_reason": "length"}
        return [head | {"choices": [finish]}, head | {"choices": [], "usage": usage}]

    def _relay(self, screen: Screen | None, splice: Splice | None) -> Relay:
        request, transcript, sequences = self.request, self.transcript, self._sequences
        flowed = transcript.events() if transcript.flowing else ()
        hold = Hold(self.dialect, holding_for(request.reading, request.body), flowed)
        filters = Filters(Stopper(sequences) if sequences else None, screen, splice, hold)
        on_flow = transcript.flow if request.reply.send and request.reply.streams_calls else None
        limit = request.settings.limits.answer
        return Relay(self.dialect, transcript.deliver, limit, filters, transcript.expect, on_flow)


def _needs_progress(request: Prepared) -> bool:
    """Its two events would add a tenth to a short request's cost. That prompt is tokenized if need be."""
    reading = request.reading
    short = reading.slots == 1 and reading.prompts[0].size <= SHORT_PROMPT and not reading.media
    return (
        not short or request.growth > 0 or "input_prefix" in request.body or "return_progress" in request.body
    )
