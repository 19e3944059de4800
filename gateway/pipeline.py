"""The way from a request to its response, on a node and on a front. Checks run once, on the node."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import orjson
import structlog

from gateway.answer.driver import Driver
from gateway.answer.machine import Answer
from gateway.answer.repairs import REPAIRS
from gateway.checks.checker import Checker
from gateway.core.errors import Code, GatewayError
from gateway.dialects.base import Generative
from gateway.dialects.lookups import GrammarCheck, InputTokens
from gateway.dialects.vectors import Embeddings, Rerank
from gateway.fleet.base import Fleet, Lease, fallbacks
from gateway.fleet.blame import Quarantine
from gateway.promptcache.misses import MissExplainer
from gateway.request import admission, grammar_route
from gateway.request.chores import SlotlessQueue
from gateway.request.leasing import caching, metering, retry
from gateway.request.leasing.channel import Channel
from gateway.request.leasing.failover import Failover
from gateway.request.leasing.spill import Spilled
from gateway.request.length import Length
from gateway.request.preparation import Preparer, for_node
from gateway.request.stages import Prepared, Reply, Request
from gateway.telemetry.observer import Incident
from gateway.wire.headers import header_list

log = structlog.get_logger()
ANSWERED_BY = "X-Gateway-Model"
_FALL_BACK_ON = {Code.MODEL_UNAVAILABLE, Code.QUEUE_FULL, Code.CONTEXT_LENGTH_EXCEEDED}
_FALL_BACK_ON |= {Code.BACKEND_FAILED, Code.BACKEND_STALLED}
_MODEL = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*"')  # in a string, its quotes would be escaped


class Pipeline(ABC):
    """Serves a request from its model, or else from the next in that model's `fallback`."""

    _table = retry.NODE

    def __init__(self, fleet: Fleet, checker: Checker, suspects: Quarantine) -> None:
        self._fleet, self._checker, self._failover = fleet, checker, Failover(fleet, self._table, suspects)
        self._driver = Driver(self._failover, checker)

    async def run(self, request: Request) -> bytes:
        """The JSON response, or nothing once a stream has been sent."""
        try:
            return await self._serve_or_spill(request)
        except GatewayError as error:
            answers = isinstance(request.dialect, Generative | Embeddings | Rerank)
            is_final = request.reply.began or request.sender.relayed  # a front falls back itself
            if is_final or not answers or error.code not in _FALL_BACK_ON:
                raise
            return await self._fall_back(request, error)
        finally:
            self._failover.spills.forget(request.observation)

    @abstractmethod
    async def _serve(self, request: Request) -> bytes: ...

    async def _fall_back(self, request: Request, error: GatewayError) -> bytes:
        """If none can take it, the client gets the error of the model that it asked for."""
        observation, asked = request.observation, str(request.asked.get("model"))
        first = observation.record.model or self._fleet.names().find(asked) or ""
        observation.resolved(first)  # one that could not be downloaded is not in the record yet
        for name in filter(request.allowed, fallbacks(self._fleet, first)):
            if (response := await self._serve_instead(request, first, name, error.code)) is not None:
                return response
        raise error

    async def _serve_or_spill(self, request: Request) -> bytes:
        """It returns to its queue if the fallback that had room refuses it."""
        observation, heading = request.observation, self._failover.spills.heading
        while True:
            try:
                return await self._serve(request)
            except Spilled:
                first, name = observation.record.model, heading[observation]
            if (response := await self._serve_instead(request, first, name, "spill_after")) is not None:
                return response
            heading.pop(observation, None)
            waited = time.monotonic() - observation.record.arrived
            request = replace(request, sender=request.sender._replace(waited=waited))

    async def _serve_instead(self, request: Request, first: str, name: str, cause: str) -> bytes | None:
        """The response of the model `name` in place of `first`, or None if it refuses."""
        observation, reply = request.observation, request.reply
        before, response = reply.headers.get(ANSWERED_BY), None
        _reset_headers(reply, header_list([name]))
        try:
            response = await self._serve_or_spill(replace(request, asked=request.asked | {"model": name}))
            return response
        except GatewayError as refusal:
            if reply.began:
                raise
            observation.incident(Incident("attempt_failed", refusal.code, f"the fallback {name}"))
        finally:
            if reply.began or response is not None:  # also if the client then leaves
                observation.incident(Incident("fallback", cause, first))
                log.info("fell back", request_id=observation.record.id, model=first, to=name, cause=cause)
        _reset_headers(reply, before)
        observation.resolved(first)
        return None

    async def _respond(self, request: Prepared, work: Callable[[Prepared], Awaitable[bytes]]) -> bytes:
        """Within its key's budget, and under our name for a variant, a fallback or a `remote_model`."""
        reply, send, accounted = request.reply, request.reply.send, self._failover.accounting.around
        if not (request.offer.base or request.offer.settings.remote_model or ANSWERED_BY in reply.headers):
            return await accounted(request, work)
        field = b'"model":' + orjson.dumps(request.offer.name)
        rename = partial(_MODEL.sub, lambda found: field)
        reply.send = (lambda events: send(rename(events))) if send else None
        try:
            return rename(await accounted(request, work))
        finally:
            reply.send = send

    async def _forward(self, request: Prepared) -> bytes:
        """Sends the request on, and its response back in one piece."""
        dialect, observation = request.dialect, request.observation
        body = request.body if request.settings.is_front else dialect.for_backend(request.body)
        payload = orjson.dumps(body) if request.payload is None else request.payload

        async def send(lease: Lease, channel: Channel) -> bytes:
            observation.attempted()
            response = await channel.send(dialect.method, dialect.target(request.model.name), payload)
            reports = request.reading.slots and not metering.hear_node(request)
            if reports and (usage := dialect.reported_usage(response)):
                observation.used(usage)
            return response

        if request.reading.slots:
            observation.count_anew()
        response = await self._failover.run(request, retry.Tries(request.demand), send, metered=True)
        return dialect.amended(response, request.body)


class NodePipeline(Pipeline):
    """Checks and prepares a request, and follows its answer to a verified ending."""

    def __init__(self, fleet: Fleet, checker: Checker, suspects: Quarantine) -> None:
        super().__init__(fleet, checker, suspects)
        self._chores, self._sketches = SlotlessQueue(), MissExplainer()
        self._length = Length(self._failover, self._chores)
        self._preparer = Preparer(self._failover, self._length)

    async def _serve(self, request: Request) -> bytes:
        fleet, failover, checker = self._fleet, self._failover, self._checker
        if isinstance(request.dialect, GrammarCheck):
            return await grammar_route.report(fleet, failover, checker, request)
        admitted = await admission.resolve(fleet, failover, request)
        admission.refuse_closed(admitted)
        admitted = await admission.check_constraints(failover, checker, admitted)
        prepared = await self._preparer.prepare(admitted)
        if isinstance(request.dialect, InputTokens):
            return await self._length.report(prepared)
        work = self._generate if isinstance(request.dialect, Generative) else self._forward_in_turn
        return await self._length.learning(prepared, self._respond(prepared, work))

    async def _generate(self, request: Prepared) -> bytes:
        answer = Answer(request, self._failover.policy, REPAIRS)
        response = await self._driver.run(answer.run())
        caching.explain(self._sketches, answer.request, answer.turn)
        return response

    def _forward_in_turn(self, request: Prepared) -> Awaitable[bytes]:
        return self._chores.run(request, request.body, partial(self._forward, request))


class FrontPipeline(Pipeline):
    """Passes a request to a node. It follows only a stream, so that another node can resume that."""

    _table = retry.FRONT

    async def _serve(self, request: Request) -> bytes:
        if isinstance(request.dialect, GrammarCheck):
            request = grammar_route.with_a_model(self._fleet, request)
        prepared = for_node(await admission.resolve(self._fleet, self._failover, request))
        return await self._respond(prepared, self._follow if request.reply.send else self._forward)

    def _follow(self, request: Prepared) -> Awaitable[bytes]:
        return self._driver.run(Answer(request, self._failover.policy).run())


def _reset_headers(reply: Reply, answered_by: str | None) -> None:
    """Removes those about what another model made of the request."""
    for name in [each for each in reply.headers if each.lower().startswith("x-gateway-")]:
        if not name.startswith("X-Gateway-Dropped-"):
            del reply.headers[name]
    if answered_by:
        reply.headers[ANSWERED_BY] = answered_by
