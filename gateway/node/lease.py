"""A request's lease on a backend of this node."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gateway.core.usage import Usage
from gateway.fleet.base import Lease
from gateway.fleet.blame import Cause, Fault
from gateway.node.instances import Instance
from gateway.node.scheduling.entities import Replica, Ticket
from gateway.promptcache.manager import READ_ANEW, SlotUse
from gateway.promptcache.slots import Prompt

if TYPE_CHECKING:
    from gateway.node.pool import Pool

Pausable = dict[Ticket, tuple["PoolLease", asyncio.Task[Any]]]  # with the task that a pause cancels


class PoolLease(Lease):
    def __init__(self, pool: "Pool", ticket: Ticket, replica: Replica, instance: Instance) -> None:
        self._pool, self._ticket, self._replica, self._instance = pool, ticket, replica, instance
        self.backend, self.name = instance.backend, replica.id
        self._slots = pool.prompt_cache.managers.get(self.backend)

    async def take_slot(self, describe: Callable[[], Prompt]) -> None:
        isolates = self._pool.prompt_cache.isolates
        if self._slots:
            prompt = describe()
            self.turn = SlotUse(prompt._replace(spreads=False) if isolates else prompt)
            await self._slots.begin(self.turn)
        elif isolates and self._instance.address:
            self.turn = SlotUse(Prompt(""), READ_ANEW)

    def release(self, usage: Usage | None = None) -> None:
        if self._slots and self.turn:
            self._slots.end(self.turn, usage)
        marks, deployment = self._ticket.demand.marks, self._replica.deployment
        if usage and marks and usage.prompt_seconds and (evaluated := usage.prompt - usage.cached) >= 32:
            sample = usage.prompt_seconds / evaluated * usage.prompt / marks[-1].size
            deployment.seconds_per_byte += (sample - deployment.seconds_per_byte) / 4
        if usage and self._ticket.slots:
            self._pool.rollout.entries[deployment].speedometer.note(usage)
        self._pool.scheduler.release(self._ticket)

    def allow_pause(self, allowed: bool) -> None:
        self._ticket.may_pause = allowed
        if allowed and (task := asyncio.current_task()):
            self._pool.pausable[self._ticket] = self, task
        else:
            self._pool.pausable.pop(self._ticket, None)

    def settle(self, prompt: int) -> None:
        self._pool.scheduler.settle(self._ticket, prompt)

    def grow(self, generated: int) -> float:
        return self._pool.scheduler.grow(self._ticket, generated)

    async def fault(self, stalled: bool, reached: bool) -> Fault:
        instance = self._instance
        found = None if instance.failure else await instance.diagnose(stalled)
        if found and not instance.stopping.is_set():
            instance.failure = instance.failure or found
            if not instance.ended.is_set():
                self._pool.scheduler.condemn(self._replica)
        if instance.failure is None:
            return Fault(Cause.LOST if reached else Cause.OUTSIDE, False, "the connection to it was cut")
        cause, detail = instance.failure
        if instance.witnesses is None:
            instance.witnesses = len(self._replica.tickets)
        alone, seen = instance.witnesses == 1, instance.pid is not None
        return Fault(cause if reached else Cause.OUTSIDE, alone, detail, seen)
