"""One backend's part of an answer, asked for as a stream or in one piece."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Carried, Choice, Usage
from gateway.dialects.base import Generative, Reading, count_tokens
from gateway.dialects.chat import Chat
from gateway.pipeline.attempts import Attempts, decode_answer
from gateway.pipeline.job import Job
from gateway.pipeline.relay import Relay
from gateway.pipeline.splice import Diverged, Splice
from gateway.upstream.backend import Backend
from gateway.upstream.http import Cut

# A brief answer ends before a hang-up would have to be noticed, even if its backend slows down fourfold.
BRIEF_SECONDS, BRIEF_TOKENS = 0.25, 32
_NOTHING = Carried()
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}".encode()


class Ended(NamedTuple):
    """How a backend ended the answer."""

    closing: list[Json]
    finishes: dict[int, bool]  # whether each choice was cut
    usage: Usage
    carried: Carried
    may_hold_text: bool  # as the start of a stop string
    plain: bytes | None = None  # the whole response, if the backend did not stream

    @property
    def tokens_with_text(self) -> int:
        """Of a single choice. The token that ends an answer has none."""
        return self.usage.generated - (not self.finishes.get(0))


@dataclass(slots=True)
class Leg:
    job: Job
    dialect: Generative
    reading: Reading
    attempts: Attempts
    backend: Backend

    async def begin(self, deliver: Callable[[bytes], None]) -> Ended:
        """The answer from its start."""
        dialect, body = self.dialect, self.job.body
        if self.backend.props.legacy and self.reading.constraints.may_call:
            # In a stream, an old build aborts when text that it has sent turns out to open a call.
            return self._as_streamed(await self._plain(), deliver)
        if self.job.send is None:
            # Text that is held back for a stop string can be recovered for one choice only.
            if dialect.needs_plain(body) or (self.reading.slots > 1 and body.get(dialect.stop_key)):
                return await self._plain()
            if self._may_do_without_a_stream() and (ended := await self._plain_if_intact()):
                return ended
        return await self.stream(body, deliver)

    async def stream(
        self,
        body: Json,
        deliver: Callable[[bytes], None],
        splice: Splice | None = None,
        carried: Carried = _NOTHING,
    ) -> Ended:
        dialect, props, relay = self.dialect, self.backend.props, self._relay(deliver, splice)
        request = "POST", dialect.path, orjson.dumps(dialect.for_backend(body))
        if not (await self.attempts.exchange(self.job, self.backend, request, relay)).streamed:
            raise GatewayError(Code.BACKEND_FAILED, "the backend did not answer with a stream")
        finishes = dialect.finishes(relay.closing, body, props.n_ctx)
        if len(finishes) < self.reading.slots:
            raise Cut("the stream stopped before its last event")
        if splice and not splice.caught_up:
            raise Diverged
        usage = self._timed(dialect.usage(relay.first or {}, relay.closing))
        if carried.text:
            prompt = max(usage.prompt - carried.prefilled, 0)
            usage = Usage(prompt, min(usage.cached, prompt), usage.generated + carried.generated)
        # A stream loses such text at a cut, and in old builds at a natural end too.
        return Ended(relay.closing, finishes, usage, carried, may_hold_text=finishes.get(0) or props.legacy)

    async def count(self, choice: Choice) -> int:
        """The tokens of a choice's text, as this backend would read it in a prompt."""

        async def ask(path: str, body: Json) -> Json:
            return await self.attempts.ask(self.job, path, body, self.backend)

        return await count_tokens(choice.text, ask, special=False)

    def _may_do_without_a_stream(self) -> bool:
        """A stream costs both sides more, but only there does llama-server reliably notice a hang-up."""
        reading, backend = self.reading, self.backend
        if reading.slots > 1 or reading.constraints or reading.prefill or backend.props.legacy:
            return False
        body, pace = self.job.body, backend.seconds_per_token
        return self.dialect.plain_equals_assembled(body) and is_brief(self.dialect.max_tokens(body), pace)

    async def _plain_if_intact(self) -> Ended | None:
        """A stream leaves out a broken character, where a plain answer marks it or fails."""
        try:
            ended = await self._plain()
        except GatewayError as error:
            if error.code is Code.GENERATION_FAILED:
                return None
            raise
        return None if _BROKEN_CHARACTER in (ended.plain or b"") else ended

    async def _plain(self) -> Ended:
        dialect, job, props = self.dialect, self.job, self.backend.props
        request = "POST", dialect.path, orjson.dumps(job.body | {"stream": False})
        response = (await self.attempts.exchange(job, self.backend, request)).body
        answer = decode_answer(response)
        closing = answer if isinstance(answer, list) else [answer]
        if not (finishes := dialect.finishes(closing, job.body, props.n_ctx)):
            raise Cut("the backend's answer does not say how it ended")
        usage = self._timed(dialect.usage({}, closing))
        if usage.generation_seconds:
            job.record.first_token = max(time.monotonic() - job.record.arrived - usage.generation_seconds, 0)
        return Ended(closing, finishes, usage, _NOTHING, may_hold_text=False, plain=response)

    def _as_streamed(self, ended: Ended, deliver: Callable[[bytes], None]) -> Ended:
        assert isinstance(self.dialect, Chat)  # an old build takes tools on no other route
        relay = self._relay(deliver)
        relay.feed(b"".join(map(self.dialect.encode, self.dialect.as_events(ended.closing[0]))))
        return ended._replace(closing=relay.closing, plain=None)

    def _relay(self, deliver: Callable[[bytes], None], splice: Splice | None = None) -> Relay:
        limit = self.attempts.settings.limits.answer
        return Relay(self.dialect, deliver, limit, splice, self.reading.constraints.must_call)

    def _timed(self, usage: Usage) -> Usage:
        if usage.generation_seconds and usage.generated > 1 and self.reading.slots == 1:
            self.backend.seconds_per_token = usage.generation_seconds / (usage.generated - 1)
        return usage


def is_brief(max_tokens: int | None, seconds_per_token: float) -> bool:
    """The first token comes with the prompt, and a stream could not be stopped before it either."""
    if max_tokens is None or max_tokens > BRIEF_TOKENS:
        return False
    return max_tokens <= 1 or (max_tokens - 1) * seconds_per_token <= BRIEF_SECONDS
