"""Makes an attempt at a request on a leased backend, and holds what goes wrong against the request."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from gateway.backend.backend import rule_out_a_hang
from gateway.backend.http import Stalled, TransportError, Unreachable
from gateway.backend.openai import OpenAIBackend
from gateway.backend.tasks import Tasks
from gateway.core.bucket import Bucket
from gateway.core.errors import Code, Crowded, GatewayError
from gateway.core.types import Json
from gateway.fleet.base import Fleet, Lease, check_kind
from gateway.fleet.blame import Cause, Fault, Quarantine
from gateway.request.leasing import caching, metering
from gateway.request.leasing.accounting import Accounting, NoRoom
from gateway.request.leasing.channel import Channel
from gateway.request.leasing.retry import Action, Failure, Policy, Setback, Table, Tries, failure_of
from gateway.request.leasing.spill import Spills
from gateway.request.openai.channel import OpenAIChannel, demand_of, has_another
from gateway.request.stages import Admitted, Prepared
from gateway.telemetry.observer import Incident

T = TypeVar("T")
Work = Callable[[Lease, Channel], Awaitable[T]]

# Retries may add a fifth to the load, beyond a reserve that covers every stream of a crashed backend.
BUDGET_RESERVE, BUDGET_PER_SECOND, BUDGET_PER_REQUEST = 2048, 2, 0.2
_TAKE_A_SLOT = ("/completion", "/infill", "/v1/chat/completions", "/v1/rerank")


class Failover:
    """Leases backends for requests. It owns the budget of retries, and the quarantine."""

    def __init__(self, fleet: Fleet, table: Table, suspects: Quarantine) -> None:
        self._fleet, self._suspects = fleet, suspects
        self._budget = Bucket(BUDGET_RESERVE, BUDGET_PER_SECOND)
        self.policy = Policy(table, lambda: not self._budget.take(time.monotonic()))
        self.accounting = Accounting()
        self.spills = Spills(fleet)
        self._leaving = Tasks()

    def admit(self, request: Admitted) -> None:
        self._budget.refund(BUDGET_PER_REQUEST)
        self._refuse_if_quarantined(request)

    async def run(self, request: Admitted, tries: Tries, work: Work[T], metered: bool = False) -> T:
        """Attempts work that begins anew each time, until it finishes or the policy gives up."""
        while True:
            try:
                return await self.attempt(request, tries, work, metered)
            except Setback as setback:
                if tries.after(setback, self.policy, request.reply.began) is Action.RETRY and metered:
                    request.observation.incident(Incident("retry", "backend"))

    async def ask(self, request: Admitted, path: str, body: Json) -> Json:
        """A small question about a request, to any of its model's backends."""
        tries = Tries(request.question_demand(slots=int(path in _TAKE_A_SLOT)))
        return await self.run(request, tries, lambda lease, channel: channel.ask(path, body | lease.fields))

    async def wait_for_replica(self, request: Admitted) -> None:
        await self.run(request, Tries(request.question_demand()), lambda lease, channel: asyncio.sleep(0))

    async def attempt(self, request: Admitted, tries: Tries, work: Work[T], metered: bool) -> T:
        """Raises Setback where another attempt may help. The tokens of `metered` work count as the key's."""
        demand = tries.demand
        counted = request if metered and demand.slots and isinstance(request, Prepared) else None
        lease, alone = await self._lease(request, tries)
        is_openai = isinstance(lease.backend, OpenAIBackend)
        channel = (OpenAIChannel if is_openai else Channel)(request, lease.backend)
        address = str(lease.backend.endpoint.address)
        at_work, undiagnosed = False, None
        try:
            if address in tries.refusals:  # there is no other
                raise tries.refusals[address]
            await self._clear_to_send(request, lease, alone)
            if demand.slots:
                await lease.take_slot(partial(caching.prompt_of, request, demand))
            at_work = demand.slots > 0
            working = work(lease, channel)
            if request.settings.is_front and _may_spill(request, tries):
                working = self.spills.from_node(channel, working)
            result = await (_pausable(lease, working) if demand.growth else working)
            if counted:
                await self._count(counted, channel)
            at_work = False
            if self._suspects and demand.slots:
                self._suspects.acquit(request.fingerprint)
            return result
        except _Paused:
            request.observation.incident(Incident("pause", lease.paused_for))
            raise Setback(Failure.PAUSED, address) from None
        except Crowded as error:
            at_work = False
            raise Setback(Failure.CROWDED, address, error) from None
        except TransportError as broken:
            at_work, undiagnosed = False, broken
            fault = await self._diagnose(request, lease, broken)
            undiagnosed = None
            self._refuse_if_quarantined(request)
            failure = Failure.UNREACHED if isinstance(broken, Unreachable) else Failure.BROKEN
            raise Setback(failure, address, _given_up(request, fault, isinstance(broken, Stalled))) from None
        except Exception as error:
            at_work = False
            if not isinstance(error, GatewayError) or address in tries.refusals:
                raise
            was_served = channel.latest and channel.latest.status == 200
            if counted and not metering.hear_node(counted) and was_served:
                await metering.count_unreported(counted, lease.backend)
            if isinstance(error, NoRoom):
                raise
            failure, failed = failure_of(error.code), demand.unfit | {address}
            if is_openai and failure is not Failure.REFUSED and has_another(request, failed):
                failure, tries.demand = Failure.UNREACHED, demand._replace(unfit=failed)
            raise Setback(failure, address, error) from None
        finally:
            if at_work or undiagnosed:  # in the middle of that, the client has left or it was paused
                request.observation.counting += 1
                self._leaving.spawn(self._see_out(channel, lease, undiagnosed, counted))
            else:
                lease.release(channel.usage)

    async def _count(self, request: Prepared, channel: Channel) -> None:
        """After work that has ended well. Some routes report nothing."""
        observation = request.observation
        if request.settings.is_front:
            self.accounting.contexts[request.model.name] = channel.backend.capabilities.n_ctx
            metering.hear_node(request)
        elif not observation.counted.prompt:
            await metering.count_unreported(request, channel.backend)
            observation.used(observation.counted)

    async def _lease(self, request: Admitted, tries: Tries) -> tuple[Lease, bool]:
        """And whether the request is a suspect, which runs alone so that the next failure convicts it."""
        alone = bool(self._suspects) and self._suspects.must_run_alone(request.fingerprint)
        demand = tries.demand._replace(alone=True) if alone else tries.demand
        if request.model.settings.api == "openai":
            demand = demand_of(request, demand)
        if waited := request.sender.waited:  # to a node, a front's request is a new one
            demand = demand._replace(returns=True, arrived=demand.arrived - waited * request.sender.relayed)
        leasing: Awaitable[Lease] = self._fleet.lease(request.model.name, demand, tries.ahead)
        if _may_spill(request, tries) and not request.settings.is_front:
            leasing = self.spills.from_queue(request, leasing)
        request.observation.waiting()
        try:
            lease = await leasing
        finally:
            request.observation.waited(self._fleet.up_since(request.model.name))
        request.observation.leased(lease.name)
        if demand.slots:
            self.spills.heading.pop(request.observation, None)
        return lease, alone

    async def _clear_to_send(self, request: Admitted, lease: Lease, alone: bool) -> None:
        self._refuse_if_quarantined(request)  # a twin may have been convicted while this one waited
        check_kind(request.model.name, lease.backend.kind, request.dialect.kind)
        if alone:
            stall = request.settings.timeouts.stall
            await rule_out_a_hang(lease.backend.endpoint, request.dialect.kind, stall)

    async def _see_out(
        self, channel: Channel, lease: Lease, broken: TransportError | None, counted: Prepared | None
    ) -> None:
        """Holds the slot of a client that has left, until the backend has let go of its request or failed.

        Clients give up sooner than a stall is declared. Else a request that hangs its backend would never
        be blamed, and the next one would be.
        """
        request = channel.request
        try:
            if channel.latest:
                await channel.latest.done  # or the question could overtake the request
            if broken := broken or await lease.backend.wind_down(request.settings.timeouts.stall):
                await self._diagnose(request, lease, broken)
            elif counted:
                await metering.count_unreported(counted, lease.backend)
        finally:
            request.observation.counting -= 1
            lease.release()

    async def _diagnose(self, request: Admitted, lease: Lease, broken: TransportError) -> Fault:
        """Learns what happened to the backend, and holds it against the request."""
        fault = await lease.fault(isinstance(broken, Stalled), not isinstance(broken, Unreachable))
        request.observation.incident(Incident("attempt_failed", fault.cause, str(broken)))
        is_ours = lease.backend.capabilities.llama_cpp and not request.settings.is_front  # else a node judges
        if is_ours and self._suspects.record(request.fingerprint, fault):
            request.observation.incident(Incident("quarantine"))
        return fault

    def _refuse_if_quarantined(self, request: Admitted) -> None:
        if self._suspects and self._suspects.is_quarantined(request.fingerprint):
            seconds = request.settings.timeouts.quarantine
            message = f"this request crashed or hung its backend repeatedly, and is refused for {seconds:g} s"
            raise GatewayError(Code.REQUEST_QUARANTINED, message)


class _Paused(Exception):
    """The fleet has hung up on the backend, as if the client had left."""


async def _pausable(lease: Lease, work: Awaitable[T]) -> T:
    lease.allow_pause(True)
    try:
        return await work
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if lease.paused_for and task and not task.uncancel():  # and the client has not left as well
            raise _Paused from None
        raise
    finally:
        lease.allow_pause(False)


def _may_spill(request: Admitted, tries: Tries) -> bool:
    """Only while it waits for its first turn."""
    is_new = not (tries.ahead or request.reply.began)
    return bool(request.offer.settings.spill_after and tries.demand.slots and is_new)


def _given_up(request: Admitted, fault: Fault, stalled: bool) -> GatewayError:
    code = Code.BACKEND_STALLED if stalled or fault.cause is Cause.STALL else Code.BACKEND_FAILED
    message = f"the backend of model '{request.model.name}' failed, and retries are spent: {fault.detail}"
    return GatewayError(code, message)
