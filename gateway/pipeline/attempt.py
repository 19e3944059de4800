"""One backend's part of an answer."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried
from gateway.dialects.base import Generative, Send, count_tokens
from gateway.dialects.chat import Chat
from gateway.pipeline.exchange import ask, decode_answer, exchange
from gateway.pipeline.job import Job
from gateway.pipeline.relay import Relay
from gateway.pipeline.splice import Diverged, Splice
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

    async def begin(self, deliver: Send) -> Ending:
        """The answer from its start. The backend streams wherever it can: only then does it see a hang-up."""
        job, dialect, body = self.job, self.dialect, self.job.body
        if job.reading.constraints.may_call and not self.backend.capabilities.streams_tool_calls:
            return self._as_streamed(await self._plain(), deliver)
        # A plain answer keeps the start of a stop string, which a replay of several choices may not find.
        if job.send is None and (
            dialect.needs_plain(body) or (job.reading.slots > 1 and body.get(dialect.stop_key))
        ):
            return await self._plain()
        return await self.stream(body, deliver)

    async def stream(
        self, body: Json, deliver: Send, splice: Splice | None = None, carried: Carried = _NOTHING
    ) -> Ending:
        dialect, capabilities, relay = self.dialect, self.backend.capabilities, self._relay(deliver, splice)
        payload = orjson.dumps(dialect.for_backend(body))
        if not (await exchange(self.job, self.backend, "POST", dialect.path, payload, relay)).streamed:
            raise GatewayError(Code.BACKEND_FAILED, "the backend did not answer with a stream")
        finishes = dialect.finishes(relay.closing, body, capabilities.n_ctx)
        if len(finishes) < self.job.reading.slots:
            raise TransportError("the stream stopped before its last event")
        if splice and not splice.caught_up:
            raise Diverged
        usage = dialect.usage(relay.first or {}, relay.closing)
        if carried.text:
            prompt = max(usage.prompt - carried.prefilled, 0)
            usage = Usage(prompt, min(usage.cached, prompt), usage.generated + carried.generated)
        unflushed: tuple[int, ...] = ()
        if body.get(dialect.stop_key):
            unflushed = tuple(
                index for index, cut in finishes.items() if cut or not capabilities.flushes_at_end
            )
        return Ending(relay.closing, finishes, usage, carried, unflushed)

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

    def _as_streamed(self, ending: Ending, deliver: Send) -> Ending:
        assert isinstance(self.dialect, Chat)  # such a build takes tools on no other route
        relay = self._relay(deliver)
        relay.feed(b"".join(map(self.dialect.encode, self.dialect.as_events(ending.closing[0]))))
        return ending._replace(closing=relay.closing, plain=None)

    def _relay(self, deliver: Send, splice: Splice | None = None) -> Relay:
        job = self.job
        return Relay(
            self.dialect, deliver, job.settings.limits.answer, splice, job.reading.constraints.must_call
        )
