"""What a request holds while it is answered: a part of its key's budget, and memory for a plain answer."""

from collections.abc import Awaitable, Callable

from gateway.accounts.budgets import RESERVATION, TokenReservation
from gateway.core.errors import Code, GatewayError
from gateway.core.share import FairShare
from gateway.dialects.base import Generative
from gateway.request.leasing import metering
from gateway.request.stages import Prepared

UNKNOWN_CONTEXT = 2**17  # of a model that this front has not had an answer from


class NoRoom(GatewayError):
    """The gateway lacks memory for an answer, so another backend would not help."""


class Accounting:
    """Reserves a request's tokens of budget and its answer's memory, and frees both however it ends."""

    def __init__(self) -> None:
        self._answers = FairShare(0)
        self.contexts: dict[str, int] = {}  # on a front, by model

    async def around(self, request: Prepared, answer: Callable[[Prepared], Awaitable[bytes]]) -> bytes:
        if not request.reading.slots:
            return await answer(request)
        sender, claim, held = request.sender, RESERVATION.get(), 0

        def hold(size: int) -> None:
            nonlocal held
            self._answers.size = request.settings.limits.bodies
            if not self._answers.try_take(sender.key, size, held):
                message = "too many large answers are in flight (`limits.bodies`); send the request again"
                raise NoRoom(Code.QUEUE_FULL, message, retry_after=1)
            held = size

        request.reply.hold = hold
        if sender.relayed:
            request.observation.keep_for_front(sender)
        try:
            if claim:
                await self._reserve(request, claim)
            return await answer(request)
        finally:
            request.reply.hold = None
            if claim:
                claim.release()
            if held:
                self._answers.give_back(sender.key, held)
            if sender.relayed:
                request.observation.keep_for_front(sender)
                metering.tell_front(request)

    async def _reserve(self, request: Prepared, claim: TokenReservation) -> None:
        request.observation.waiting()
        try:
            await claim.reserve(self._most_tokens(request), request.settings.timeouts.queue)
        finally:
            request.observation.waited(0)

    def _most_tokens(self, request: Prepared) -> int:
        reading, dialect = request.reading, request.dialect
        known = request.capabilities.n_ctx or self.contexts.get(request.model.name)
        context, choices, most = known or UNKNOWN_CONTEXT, reading.choices_per_prompt, 0
        if isinstance(dialect, Generative):
            most = min(dialect.max_tokens(request.body) or context, context)
        unknown = reading.media or "input_prefix" in request.body
        sizes = (context if unknown else each.size for each in reading.prompts)
        return sum(min(size + most * choices, context * choices) for size in sizes)
