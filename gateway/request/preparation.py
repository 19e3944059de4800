"""Makes an `Admitted` request a `Prepared` one, which has the body that its backend gets."""

import asyncio
from dataclasses import replace

from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError
from gateway.core.sender import Priority
from gateway.dialects.base import Generative
from gateway.fleet.prefix import conversation_of
from gateway.request import replicas
from gateway.request.edits import prepared_body
from gateway.request.infill import InfillPrompts
from gateway.request.leasing.failover import Failover
from gateway.request.length import Length
from gateway.request.stages import Admitted, Prepared

STRAGGLER_SECONDS = 3
_UNKNOWN = Capabilities(0, 0)


class Preparer:
    """Prepares the requests of a node."""

    def __init__(self, failover: Failover, length: Length) -> None:
        self._failover, self._length, self._infills = failover, length, InfillPrompts(failover)

    async def prepare(self, request: Admitted) -> Prepared:
        """A refusal waits for a replica that is only now coming up, since those behind `urls` may differ."""
        model = request.model
        if not model.replicas:  # only at its first load: later, what it can do is known even while unloaded
            await self._failover.wait_for_replica(request)
        if model.settings.api == "openai" and (widest := model.widest):
            # Only its server can tell whether a prompt fits. With no `growth`, the answer is never paused.
            body = prepared_body(request, request.reading, widest)
            return request.becoming(Prepared, replicas=model.replicas, capabilities=widest, body=body)
        known = len(model.replicas)
        try:
            return await self._prepare(request)
        except GatewayError:
            if model.loading and len(model.replicas) < len(model.settings.urls):
                await asyncio.wait(model.loading, timeout=STRAGGLER_SECONDS)
            if len(model.replicas) == known:
                raise
            return await self._prepare(request)

    async def _prepare(self, request: Admitted) -> Prepared:
        fitting, widest = replicas.choose(request)
        unfit = frozenset(request.model.replicas.keys() - fitting.keys())
        if self._infills.is_needed(request, widest):
            request = replace(request, reading=await self._infills.read(request, widest))
        body = prepared_body(request, request.reading, widest)
        draft = request.becoming(Prepared, unfit=unfit, replicas=fitting, capabilities=widest, body=body)
        fitted, tokens, small = await self._length.fit(draft)
        tokens, growth = _room(fitted, tokens)
        return fitted.becoming(Prepared, unfit=unfit | small, tokens=tokens, growth=growth)


def for_node(request: Admitted) -> Prepared:
    """On a front, whose node prepares the request itself. It names the conversation for that node."""
    sender = request.sender
    if request.prefix:
        sender = sender._replace(conversation=conversation_of(request.prefix, request.model.name))
    body = request.reading.body
    return request.becoming(Prepared, sender=sender, replicas={}, capabilities=_UNKNOWN, body=body)


def _room(request: Prepared, prompt: int) -> tuple[int, int]:
    """Its `tokens` and `growth`. An answer that can go on from any point claims its room only as it grows."""
    if not isinstance(dialect := request.dialect, Generative):
        return prompt, 0
    most = dialect.max_tokens(request.body) or request.capabilities.n_ctx
    if (request.capabilities.shared_kv or request.priority is Priority.LOW) and _can_pause(request, dialect):
        return prompt, most
    return (prompt + most) * request.reading.slots, 0


def _can_pause(request: Prepared, dialect: Generative) -> bool:
    """Whether it can be continued without a replay, which may differ."""
    body, found, traits = request.body, request.reading.constraints, request.capabilities.traits
    if request.reading.slots > 1 or body.get("grammar_lazy") or "<" in (found.grammar or ""):
        return False
    if dialect.templated and not traits.continues(reasoning=bool(traits.template and traits.switch)):
        return False
    return not dialect.needs_plain(body) and dialect.continued(body, "a") is not None
