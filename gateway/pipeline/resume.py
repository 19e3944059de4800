"""Goes on with an answer that a backend left unfinished."""

import contextlib

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Carried, Choice
from gateway.pipeline.leg import Ended, Leg
from gateway.pipeline.splice import Diverged, Splice
from gateway.pipeline.transcript import Transcript, choices
from gateway.telemetry.metrics import Metrics
from gateway.wire import sse


class Resume:
    """Plain text continues from a prefill. The rest is replayed, and checked against what was sent."""

    def __init__(self, leg: Leg, transcript: Transcript, metrics: Metrics) -> None:
        self._leg, self._transcript, self._metrics = leg, transcript, metrics
        self._sent = transcript.events()

    async def run(self) -> Ended:
        leg, transcript = self._leg, self._transcript
        choice = choices(leg.dialect, self._sent)[0]
        plain = choice.is_plain and leg.reading.slots == 1 and not leg.reading.constraints
        if plain and choice.text and (continued := leg.dialect.continued(leg.job.body, choice.text)):
            size, prefilled = transcript.size, await leg.count(choice)
            if prefilled < len(choice.fragments):
                # As a prefill, the text would merge into tokens that the model never wrote.
                with contextlib.suppress(Diverged):
                    return await self._replay()
            try:
                return await self._prefill(continued, choice, prefilled)
            except GatewayError as error:
                # Some templates take no prefill, and a prefill may fill the context.
                if error.status != 400 or transcript.size != size:
                    raise
        try:
            return await self._replay()
        except Diverged:
            message = "the backend failed in mid-answer, and a replay did not repeat what had been sent"
            raise GatewayError(Code.BACKEND_FAILED, message) from None

    async def _replay(self) -> Ended:
        leg = self._leg
        self._metrics.resumes.labels(leg.job.record.model, "replay").inc()
        splice = Splice(leg.dialect, self._sent, replay=True)
        return await leg.stream(leg.job.body, self._transcript.deliver, splice)

    async def _prefill(self, body: Json, choice: Choice, prefilled: int) -> Ended:
        leg, dialect = self._leg, self._leg.dialect
        carried = Carried(choice.text, max(prefilled, len(choice.fragments)), prefilled)
        limit = dialect.max_tokens(body)
        spent = limit is not None and carried.generated >= limit
        if limit is not None:
            body |= {key: max(limit - carried.generated, 1) for key in dialect.limit_keys if key in body}
            carried = Carried(choice.text, min(carried.generated, limit - 1), prefilled)
        self._metrics.resumes.labels(leg.job.record.model, "prefill").inc()
        splice = Splice(dialect, self._sent, replay=False, mute=spent)
        return await leg.stream(body, self._transcript.deliver, splice, carried)


async def held_text(leg: Leg, sent: list[Json], choice: Choice, ended: Ended) -> bytes:
    """The events of what the backend held back as the start of a stop string, and lost when it ended there.

    A replay without the stop strings says what it was.
    """
    dialect, body = leg.dialect, leg.job.body
    if ended.tokens_with_text <= await leg.count(choice):
        return b""
    tail: list[bytes] = []
    unstopped: Json = body | {dialect.stop_key: []} | dict.fromkeys(dialect.limit_keys, ended.usage.generated)
    try:
        await leg.stream(unstopped, tail.append, Splice(dialect, sent, replay=True))
    except Diverged:
        return b""
    events = b"".join(tail)
    text = choices(dialect, sse.decode_all(events))[0].text
    return events if text and not any(stop in choice.text + text for stop in body[dialect.stop_key]) else b""
