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
from gateway.dialects.vectors import Embeddings, Rerank
from gateway.fleet.prefix import marks
from gateway.request.chores import SlotlessQueue
from gateway.request.counting import Measure, PromptCounts
from gateway.request.edits import prepared_body
from gateway.request.images import ImageCounts
from gateway.request.leasing.failover import Failover
from gateway.request.rendering import LEAST_BYTES, loops
from gateway.request.stages import Prepared
from gateway.request.truncation import with_inputs_cut


class Length:
    """Holds prompts against the context, and remembers the counts of those that were served."""

    def __init__(self, failover: Failover, chores: SlotlessQueue) -> None:
        self._failover, self._chores = failover, chores
        self._counts, self._images = PromptCounts(), ImageCounts()

    async def fit(self, request: Prepared) -> tuple[Prepared, int, set[str]]:
        """The request, shortened if it may be; the most tokens of its prompts; and the replicas too small.

        Raises `context_length_exceeded` if all are.
        """
        if isinstance(request.dialect, Embeddings | Rerank):
            request = await with_inputs_cut(request, partial(self._ask, request))
        bounds = [self._bound(request, prompt) for prompt in request.reading.prompts]
        if None not in bounds:
            return request, sum(filter(None, bounds)), set()
        reserve, media = _reserve(request), request.reading.media and _has_media(request)
        if media and not (_must_count_media(request) or _too_many_messages(request)):
            sizes = [request.capabilities.n_ctx - reserve]  # the backend will refuse it if need be
        else:
            request, sizes = await self._sizes(request)
        needed = max(sizes, default=0) + reserve
        too_small = {address for address, each in request.replicas.items() if each.n_ctx < needed}
        return request, sum(sizes), too_small

    async def report(self, request: Prepared) -> bytes:
        """Answers a request for a count, which may exceed the context."""
        measure = self._measure(request, Chat(), sys.maxsize)
        tokens, _ = await measure.count(request.body, Prompt("messages", 0))
        return orjson.dumps({"input_tokens": tokens})

    async def learning(self, request: Prepared, answering: Awaitable[bytes]) -> bytes:
        """Learns from an answer what its prompt really took, or from a refusal a limit that was hidden."""
        try:
            response = await answering
        except GatewayError as error:
            raise _reworded(request, error) if error.details.get("untranslated") else error from None
        usage, reading = request.observation.record.usage, request.reading
        if usage and reading.prompts and reading.prompts[0].templated and not reading.media:
            self._counts.note(request.model.identity, request.prefix, usage.prompt)
        return response

    def _measure(self, request: Prepared, dialect: Dialect, most: int) -> Measure:
        ask, overflows_at = partial(self._ask, request), request.capabilities.overflows_at
        if not (request.reading.media and dialect.templated):
            return Measure(dialect, most, ask)
        settings = request.model.settings
        identity = repr((request.model.identity, settings.mmproj, settings.args, request.owner))
        count = partial(self._images.count, identity=identity, overflows_at=overflows_at, ask=ask)
        return Measure(dialect, most, ask, count)

    async def _ask(self, request: Prepared, path: str, body: Json) -> Json:
        return await self._chores.run(request, body, partial(self._failover.ask, request, path, body))

    async def _sizes(self, request: Prepared) -> tuple[Prepared, list[int]]:
        """The request as it fits, and an upper bound of each prompt's tokens."""
        most = request.capabilities.n_ctx - _reserve(request)
        measure = self._measure(request, request.dialect, most)
        try:
            return request, [await self._size(request, measure, each) for each in request.reading.prompts]
        except GatewayError as error:
            too_long = error.code in (Code.CONTEXT_LENGTH_EXCEEDED, Code.REQUEST_TOO_LARGE)
            shorter = too_long and _may_truncate(request) and await _truncated(request, measure, most)
            if not shorter:
                raise
        return shorter, [await self._size(shorter, measure, shorter.reading.prompts[0])]

    def _bound(self, request: Prepared, prompt: Prompt) -> int | None:
        """The most tokens that it can have, if that is as good as a count on every replica."""
        if request.reading.media or _too_many_messages(request):
            return None
        known, bound = self._counts.bound(request.model.identity, request.prefix)
        bound = min(prompt.size, bound or prompt.size)
        if prompt.templated and bound - known > LEAST_BYTES and loops(request.body).are_too_many:
            return None
        most = bound + (request.capabilities.template_bytes if prompt.templated else 0) + _reserve(request)
        for each in request.replicas.values():
            # Where slots share a cache, a loose bound keeps others waiting until the backend has counted.
            if most > each.n_ctx or (each.shared_kv and bound - known > each.n_ctx // each.slots):
                return None
        return bound

    async def _size(self, request: Prepared, measure: Measure, prompt: Prompt) -> int:
        if (bound := self._bound(request, prompt)) is not None:
            return bound
        widest, reserve = request.capabilities, _reserve(request)
        tokens, estimated = await measure.count(request.body, prompt)
        if tokens + reserve > widest.n_ctx:
            raise overflow(
                request.model.name, prompt.param, tokens, widest, widest.n_ctx - reserve, estimated
            )
        return tokens


def _reserve(request: Prepared) -> int:
    """A prompt for generation must leave room for one token."""
    return isinstance(request.dialect, Generative)


def _too_many_messages(request: Prepared) -> bool:
    return request.dialect.templated and len(request.body["messages"]) > MAX_MESSAGES


def _has_media(request: Prepared) -> bool:
    """After the history was repaired."""
    return not request.dialect.templated or any(map(media_of, request.body["messages"]))


def _must_count_media(request: Prepared) -> bool:
    """That takes a slot for a moment, so it is done only where more than a refusal depends on it."""
    widest = request.capabilities
    if not (request.dialect.templated and widest.vision):
        return False
    unequal = any(each.n_ctx < widest.n_ctx for each in request.replicas.values())
    return unequal or widest.shared_kv or _may_truncate(request)


def _may_truncate(request: Prepared) -> bool:
    return request.model.settings.overflow == "truncate" or request.asked.get("truncation") == "auto"


async def _truncated(request: Prepared, measure: Measure, most: int) -> Prepared | None:
    """Without its oldest turns, if there are any to drop."""
    dialect, prepare = request.dialect, partial(prepared_body, request, capabilities=request.capabilities)
    if not isinstance(dialect, Generative):
        return None
    room = min(dialect.max_tokens(request.body) or most, most // 4)
    turns = await measure.turns_to_drop(request.reading.body, prepare, room)
    if not turns or (shorter := dialect.shortened(request.reading.body, turns)) is None:
        return None
    reading = dialect.read(shorter)
    request.reply.headers["X-Gateway-Truncated-Turns"] = str(turns)
    return replace(
        request, reading=reading, prefix=marks(reading.parts, request.owner), body=prepare(reading)
    )


def _reworded(request: Prepared, error: GatewayError) -> GatewayError:
    """The backend's own refusal in our words. For media, or a hidden limit, it is all there is."""
    limits, n_ctx, model = request.capabilities, error.details["n_ctx"], request.model
    if n_ctx and n_ctx < limits.n_ctx:
        limits = replace(limits, n_ctx=n_ctx)
        if not _reserve(request) and len(model.settings.urls) == 1:
            model.learn(model.settings.urls[0], limits)  # its physical batch, which no route reports
    longest = max(request.reading.prompts, key=lambda prompt: prompt.size, default=None)
    param = longest.param if longest else "prompt"
    return overflow(
        model.name, param, error.details["n_prompt_tokens"], limits, limits.n_ctx - _reserve(request)
    )
