"""One backend's part of an answer."""

from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import orjson

from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried
from gateway.dialects.base import Generative, Send, count_tokens
from gateway.dialects.chat import Chat
from gateway.pipeline.exchange import ask, decode_answer, exchange
from gateway.pipeline.job import Job
from gateway.pipeline.relay import Gatherer, Relay
from gateway.pipeline.splice import Diverged, Splice
from gateway.pipeline.transcript import Transcript
from gateway.upstream.backend import Backend
from gateway.upstream.http import TransportError

_NOTHING = Carried()


class Ending(NamedTuple):
    """How a backend ended the answer."""

    closing: list[Json]  # the events that are held back until it is verified
    finishes: dict[int, bool]  # whether each choice was cut
    usage: Usage
    carried: Carried = _NOTHING
    unflushed: tuple[int, ...] = ()  # the choices that may have lost the start of a stop string
    plain: bytes | None = None  # the whole response, if the backend did not stream


@dataclass(slots=True)
class Attempt:
    job: Job
    dialect: Generative
    backend: Backend

    def begin(self, transcript: Transcript) -> Awaitable[Ending]:
        """The answer from its start. The backend streams wherever it can: only then does it see a hang-up."""
        job, dialect, body = self.job, self.dialect, self.job.body
        if job.reading.constraints.may_call and not self.backend.capabilities.streams_tool_calls:
            return self._plain_as_stream(transcript.deliver)
        if job.send or (job.reading.constraints.must_call and not dialect.needs_plain(body)):
            return self.stream(body, transcript.deliver)
        # A plain answer keeps the start of a stop string, which a replay of several choices may not find.
        if dialect.needs_plain(body) or (job.reading.slots > 1 and body.get(dialect.stop_key)):
            return self._plain()
        return self._gather(transcript)

    async def stream(
        self, body: Json, deliver: Send, splice: Splice | None = None, carried: Carried = _NOTHING
    ) -> Ending:
        relay = self._relay(deliver, splice)
        await self._send(body, relay)
        ending = self._ending(body, relay, carried)
        if splice and not splice.caught_up:
            raise Diverged
        return ending

    async def count(self, text: str) -> int:
        """The tokens of an answer's text, as this backend would read it in a prompt."""
        return await count_tokens(text, partial(ask, self.job, self.backend), special=False)

    async def _plain(self) -> Ending:
        dialect, job = self.dialect, self.job
        payload = orjson.dumps(job.body | {"stream": False})
        response = (await exchange(job, self.backend, "POST", dialect.path, payload)).body
        answer = decode_answer(response)
        closing = answer if isinstance(answer, list) else [answer]
        if not (finishes := dialect.finishes(closing, job.body, self.backend.capabilities.n_ctx)):
            raise TransportError("the backend's answer does not say how it ended")
        return Ending(closing, finishes, dialect.usage({}, closing), plain=response)

    async def _plain_as_stream(self, deliver: Send) -> Ending:
        assert isinstance(self.dialect, Chat)  # such a build takes tools on no other route
        ending, relay = await self._plain(), self._relay(deliver)
        relay.feed(b"".join(map(self.dialect.encode, self.dialect.as_events(ending.closing[0]))))
        return ending._replace(closing=relay.closing, plain=None)

    async def _gather(self, transcript: Transcript) -> Ending:
        gatherer = Gatherer(self.dialect, transcript.expect, self.job.settings.limits.answer)
        await self._send(self.job.body, gatherer)
        transcript.adopt(gatherer.read())
        return self._ending(self.job.body, gatherer, _NOTHING)

    def _send(self, body: Json, reader: Relay | Gatherer) -> Awaitable[object]:
        payload = orjson.dumps(self.dialect.for_backend(body))
        return exchange(self.job, self.backend, "POST", self.dialect.path, payload, reader)

    def _ending(self, body: Json, reader: Relay | Gatherer, carried: Carried) -> Ending:
        dialect, capabilities = self.dialect, self.backend.capabilities
        finishes = dialect.finishes(reader.closing, body, capabilities.n_ctx)
        if len(finishes) < self.job.reading.slots:
            raise TransportError("the stream stopped before its last event")
        usage = dialect.usage(reader.first or {}, reader.closing)
        if carried.text:
            prompt = max(usage.prompt - carried.prefilled, 0)
            usage = Usage(prompt, min(usage.cached, prompt), usage.generated + carried.generated)
        unflushed: tuple[int, ...] = ()
        if body.get(dialect.stop_key):
            unflushed = tuple(
                index for index, cut in finishes.items() if cut or not capabilities.flushes_at_end
            )
        return Ending(reader.closing, finishes, usage, carried, unflushed)

    def _relay(self, deliver: Send, splice: Splice | None = None) -> Relay:
        job = self.job
        return Relay(
            self.dialect, deliver, job.settings.limits.answer, splice, job.reading.constraints.must_call
        )
