"""Runs work on a leased backend, and on the next when the table says so: retry budget and quarantine."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from gateway.core.errors import Code
from gateway.core.errors import Crowded
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.fleet.base import Fleet
from gateway.fleet.base import Lease
from gateway.fleet.base import check_kind
from gateway.request.leasing import caching
from gateway.request.leasing import channel
from gateway.request.leasing import metering
from gateway.request.leasing.accounting import Accounting
from gateway.request.leasing.accounting import NoRoom
from gateway.request.job import Job
from gateway.request.leasing.pausing import Paused
from gateway.request.leasing.pausing import pausable
from gateway.fleet.blame import Cause
from gateway.fleet.blame import Fault
from gateway.fleet.blame import Suspects
from gateway.core.bucket import Bucket
from gateway.node.scheduling.entities import Demand
from gateway.request.leasing.retry import Action
from gateway.request.leasing.retry import Failure
from gateway.request.leasing.retry import Table
from gateway.request.leasing.retry import decide
from gateway.request.leasing.retry import failure_of
from gateway.telemetry.observer import Incident
from gateway.backend.backend import Backend
from gateway.backend.backend import rule_out_a_hang
from gateway.backend.http import Stalled
from gateway.backend.http import TransportError
from gateway.backend.http import Unreachable

T = TypeVar("T")
Work = Callable[[Lease, Action], Awaitable[T]]

# Retries may add a fifth to the load, beyond a reserve that covers every stream of a crashed backend.
BUDGET_RESERVE, BUDGET_PER_SECOND, BUDGET_PER_REQUEST = 2048, 2, 0.2
_TAKE_A_SLOT = ("/completion", "/infill", "/v1/chat/completions", "/v1/rerank", "/infill")


class Failover:
    def __init__(self, fleet: Fleet, table: Table, suspects: Suspects) -> None:
        self._fleet, self._table, self._suspects = fleet, table, suspects
        self._budget = Bucket(BUDGET_RESERVE, BUDGET_PER_SECOND)
        self.accounting = Accounting()
        self._leaving: set[asyncio.Task[None]] = set()

    def admit(self, job: Job) -> None:
        self._budget.refund(BUDGET_PER_REQUEST)
        self._refuse_if_quarantined(job)

    def after(self, job: Job, failures: list[Failure]) -> Action:
        """What follows the last of `failures`: what the table says, while the budget lasts."""
        action = decide(self._table, failures, job.output_began)
        return (
            action if action is Action.GIVE_UP or not self._budget.take(time.monotonic()) else Action.GIVE_UP
        )

    async def run(
        self,
        job: Job,
        demand: Demand,
        work: Work[T],
        ahead: bool = False,
        metered: bool = True,
    ) -> T:
        """`ahead` is for a job that has had its turn in the queue already.

        All work that takes a slot is counted here, unless it is a question of the gateway's own.
        """
        if metered := metered and demand.slots > 0:
            job.observation.count_anew()
        action, failures, refusals = Action.START, list[Failure](), dict[str, GatewayError]()
        while True:
            lease, alone = await self._lease(job, demand, ahead)
            address, at_work, undiagnosed = str(lease.backend.endpoint.address), False, None
            usage, earlier = None, job.exchange
            try:
                if address in refusals:  # there is no other
                    raise refusals[address]
                await self._clear_to_send(job, lease.backend, alone)
                if demand.slots:
                    await lease.take_slot(partial(caching.prompt_of, job, demand))
                at_work = demand.slots > 0
                working = work(lease, action)
                result = await (pausable(job, lease, working) if demand.growth else working)
                if metered:
                    await self._count(job, lease.backend)
                at_work, usage = False, job.measured
                if self._suspects and demand.slots:
                    self._suspects.acquit(job.fingerprint)
                return result
            except Paused:
                action, ahead, demand = Action.CONTINUE, True, demand._replace(pauses=demand.pauses + 1)
                job.observation.incident(Incident("pause", lease.paused_for))
            except Crowded:  # some tokens went unseen, so this time it reserves all that it may need
                at_work, ahead = False, True
                demand = demand._replace(
                    tokens=demand.tokens + demand.growth, growth=0, pauses=demand.pauses + 1
                )
                failures.append(Failure.CROWDED)
                if (action := self.after(job, failures)) is Action.GIVE_UP:
                    raise
            except TransportError as broken:
                at_work, ahead, undiagnosed = False, True, broken
                fault = await self._diagnose(job, lease, broken)
                undiagnosed = None
                self._refuse_if_quarantined(job)
                failures.append(Failure.UNREACHED if isinstance(broken, Unreachable) else Failure.BROKEN)
                if (action := self.after(job, failures)) is Action.GIVE_UP:
                    raise _given_up(job.model.name, fault, isinstance(broken, Stalled)) from None
            except Exception as error:
                at_work = False
                if not isinstance(error, GatewayError) or address in refusals:
                    raise
                began = job.exchange and job.exchange is not earlier and job.exchange.status == 200
                if metered and not metering.hear_node(job) and began:
                    await metering.count_unreported(job, lease.backend)
                if isinstance(error, NoRoom):
                    raise
                refusals[address] = error
                failures.append(failure_of(error.code))
                if (action := self.after(job, failures)) is Action.GIVE_UP:
                    raise
            finally:
                if at_work or undiagnosed:  # in the middle of that, the client has left or it was paused
                    job.observation.counting += 1
                    task = asyncio.create_task(self._see_out(job, lease, undiagnosed, metered))
                    self._leaving.add(task)
                    task.add_done_callback(self._leaving.discard)
                else:
                    lease.release(usage)
            demand = demand._replace(avoid=demand.avoid | {address}, generated=job.generated)

    async def ask(self, job: Job, path: str, body: Json) -> Json:
        """A small question about a job, to any of its model's backends."""
        demand = job.question_demand(slots=int(path in _TAKE_A_SLOT))
        return await self.run(
            job,
            demand,
            lambda lease, _: channel.ask(job, lease.backend, path, body | lease.fields),
            metered=False,
        )

    async def wait_for_replica(self, job: Job) -> None:
        await self.run(job, job.question_demand(), lambda lease, _: asyncio.sleep(0))

    async def _count(self, job: Job, backend: Backend) -> None:
        """After work that has ended well. Some routes report nothing."""
        observation = job.observation
        if job.settings.is_front:
            self.accounting.contexts[job.model.name] = backend.capabilities.n_ctx
            metering.hear_node(job)
        elif not observation.counted.prompt:
            await metering.count_unreported(job, backend)
            observation.used(observation.counted)

    async def _lease(self, job: Job, demand: Demand, ahead: bool) -> tuple[Lease, bool]:
        """And whether the job is a suspect, which runs alone so that the next failure convicts it."""
        alone = bool(self._suspects) and self._suspects.must_run_alone(job.fingerprint)
        job.observation.waiting()
        try:
            lease = await self._fleet.lease(
                job.model.name, demand._replace(alone=True) if alone else demand, ahead
            )
        finally:
            job.observation.waited(self._fleet.up_since(job.model.name))
        job.observation.leased(lease.name)
        return lease, alone

    async def _clear_to_send(self, job: Job, backend: Backend, alone: bool) -> None:
        kind = job.request.dialect.kind
        self._refuse_if_quarantined(job)  # a twin may have been convicted while this one waited
        check_kind(job.model.name, backend.kind, kind)
        if alone:
            await rule_out_a_hang(backend.endpoint, kind, job.settings.timeouts.stall)

    async def _see_out(self, job: Job, lease: Lease, broken: TransportError | None, metered: bool) -> None:
        """Holds the slot of a client that has left, until the backend has let go of its request or failed.

        Clients give up sooner than a stall is declared. Else a request that hangs its backend would never
        be blamed, and the next one would be.
        """
        try:
            if job.exchange:
                await job.exchange.done  # or the question could overtake the request
            if broken := broken or await lease.backend.wind_down(job.settings.timeouts.stall):
                await self._diagnose(job, lease, broken)
            elif metered:
                await metering.count_unreported(job, lease.backend)
        finally:
            job.observation.counting -= 1
            lease.release()

    async def _diagnose(self, job: Job, lease: Lease, broken: TransportError) -> Fault:
        """Learns what happened to the backend, and holds it against the request."""
        fault = await lease.fault(isinstance(broken, Stalled), not isinstance(broken, Unreachable))
        job.observation.incident(Incident("attempt_failed", fault.cause, str(broken)))
        if self._suspects.record(job.fingerprint, fault):
            job.observation.incident(Incident("quarantine"))
        return fault

    def _refuse_if_quarantined(self, job: Job) -> None:
        if self._suspects and self._suspects.is_quarantined(job.fingerprint):
            seconds = job.settings.timeouts.quarantine
            message = f"this request crashed or hung its backend repeatedly, and is refused for {seconds:g} s"
            raise GatewayError(Code.REQUEST_QUARANTINED, message)


def _given_up(model: str, fault: Fault, stalled: bool) -> GatewayError:
    code = Code.BACKEND_STALLED if stalled or fault.cause is Cause.STALL else Code.BACKEND_FAILED
    return GatewayError(code, f"the backend of model '{model}' failed, and retries are spent: {fault.detail}")
