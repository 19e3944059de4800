"""Goes on with an answer that a backend left unfinished."""

import contextlib

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.answer import Carried, Choice
from gateway.pipeline.attempt import Attempt, Ending
from gateway.pipeline.splice import Diverged, Splice
from gateway.pipeline.transcript import Transcript, choices
from gateway.telemetry.observer import Incident


class Resume:
    """Plain text continues from a prefill. The rest is replayed, and checked against what was sent."""

    def __init__(self, attempt: Attempt, transcript: Transcript) -> None:
        self._attempt, self._transcript = attempt, transcript
        self._sent = transcript.events()

    async def run(self) -> Ending:
        attempt, transcript = self._attempt, self._transcript
        choice = choices(attempt.dialect, self._sent)[0]
        plain = choice.is_plain and attempt.job.reading.slots == 1 and not attempt.job.reading.constraints
        if plain and choice.text and (continued := attempt.dialect.continued(attempt.job.body, choice.text)):
            tokens, prefilled = transcript.tokens(), await attempt.count(choice.text)
            if prefilled < len(choice.fragments):
                # As a prefill, the text would merge into tokens that the model never wrote.
                with contextlib.suppress(Diverged):
                    return await self._replay()
            try:
                return await self._prefill(continued, choice, prefilled)
            except GatewayError as error:
                # Some templates take no prefill, and a prefill may fill the context.
                if error.status != 400 or transcript.tokens() != tokens:
                    raise
        try:
            return await self._replay()
        except Diverged:
            message = "the backend failed in mid-answer, and a replay did not repeat what had been sent"
            raise GatewayError(Code.BACKEND_FAILED, message) from None

    async def _replay(self) -> Ending:
        attempt = self._attempt
        attempt.job.observation.incident(Incident("resume", "replay"))
        splice = Splice(attempt.dialect, self._sent, replay=True)
        return await attempt.stream(attempt.job.body, self._transcript.deliver, splice)

    async def _prefill(self, body: Json, choice: Choice, prefilled: int) -> Ending:
        attempt, dialect = self._attempt, self._attempt.dialect
        carried = Carried(choice.text, max(prefilled, len(choice.fragments)), prefilled)
        limit = dialect.max_tokens(body)
        spent = limit is not None and carried.generated >= limit
        if limit is not None:
            body = body | {
                key: max(limit - carried.generated, 1) for key in dialect.limit_keys if key in body
            }
            carried = Carried(choice.text, min(carried.generated, limit - 1), prefilled)
        attempt.job.observation.incident(Incident("resume", "prefill"))
        splice = Splice(dialect, self._sent, replay=False, mute=spent)
        return await attempt.stream(body, self._transcript.deliver, splice, carried)
