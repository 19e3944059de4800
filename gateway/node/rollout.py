"""Hands planned models to the scheduler, and rolls changes out to them as `changes` describes."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import structlog

from gateway.core.errors import Code, GatewayError
from gateway.node.entry import Entry
from gateway.node.scheduling.entities import Deployment

if TYPE_CHECKING:
    from gateway.node.pool import Pool

log = structlog.get_logger()
SETTLE_SECONDS = 30


class Rollout:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self.entries: WeakKeyDictionary[Deployment, Entry] = WeakKeyDictionary()  # what each one runs
        self._staged: dict[Entry, Deployment] = {}  # on trial beside their models

    def deploy(self, entry: Entry) -> None:
        assert entry.plan is not None
        self._pool.update_usable()
        if self._pool.catalog.change_to(entry) and not self.takes_its_place(entry):
            return
        for ticket in list(self._pool.scheduler.queues.get(entry.plan.name, ())):
            if ticket.demand.arrived <= entry.void_until:
                self._pool.scheduler.release(ticket)
                self._pool.refuse(ticket, file_replaced(ticket.model))
        self.entries[self._pool.scheduler.deploy(entry.plan)] = entry
        self._pool.review_due.set()

    def follow_changes(self) -> None:
        """After a reload: withdraws the trials that it took back, and begins those that it asks for."""
        catalog = self._pool.catalog
        for entry in [each for each in self._staged if not catalog.change_to(each)]:
            self.withdraw(entry)
        for name, change in catalog.changes.items():
            if change.on_trial and not change.new.preparing and catalog.entries[name] is change.old:
                self._pool.tasks.spawn(self._prepare_change(change.new))

    def accept(self, entry: Entry) -> None:
        """A process of this entry has loaded and answered, which ends its trial."""
        if change := self._pool.catalog.change_to(entry):
            self._pool.catalog.accept(change)
            if staged := self._staged.pop(entry, None):
                self._pool.scheduler.promote(staged)

    def withdraw(self, entry: Entry) -> bool:
        """Stops its trial beside the old processes. False if it had none."""
        if staged := self._staged.pop(entry, None):
            self._pool.scheduler.wind_down(staged)
        return staged is not None

    async def settled(self) -> dict[str, str]:
        catalog, give_up = self._pool.catalog, time.monotonic() + SETTLE_SECONDS
        while time.monotonic() < give_up and any(
            each.on_trial and (catalog.entries[name] is each.old or not each.new.plan)
            for name, each in catalog.changes.items()
        ):
            await asyncio.sleep(0.05)
        return {name: each.refusal for name, each in catalog.changes.items() if each.refusal}

    def takes_its_place(self, entry: Entry, beside: bool = True) -> bool:
        """Begins the trial of a change. False if that runs beside the old entry, or is refused."""
        catalog = self._pool.catalog
        change = catalog.change_to(entry)
        assert change is not None and entry.plan is not None
        waits = catalog.entries[entry.model.name] is change.old
        if lack := self._pool.scheduler.lack_of_room(entry.plan):
            catalog.refuse(change, lack.message)
        elif waits and change.old.serving and beside and self._stage(entry, Deployment.of(entry.plan)):
            return False
        elif waits and change.old.serving and not change.can_return:
            reason = "there is no room to try it, and the old files are gone. Unload the model to take it up"
            catalog.refuse(change, reason)
        else:
            catalog.switch_to(entry)
        return catalog.entries[entry.model.name] is entry

    def _stage(self, entry: Entry, deployment: Deployment) -> bool:
        self.entries[deployment] = entry
        if started := self._pool.scheduler.stage(deployment):
            self._staged[entry] = deployment
        return started

    def note_refusal(self, name: str, reason: str) -> None:
        self._pool.journal.note("config", name, "change_refused", reason)
        log.error("change refused, so the model runs as before", model=name, reason=reason)

    async def _prepare_change(self, entry: Entry) -> None:
        with contextlib.suppress(GatewayError):  # which its change keeps
            await self._pool.catalog.renew(entry)


def file_replaced(name: str) -> GatewayError:
    message = f"the file of model '{name}' was replaced after this request was checked; send it again"
    return GatewayError(Code.MODEL_UNAVAILABLE, message, retry_after=1)
