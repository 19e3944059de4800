"""The pool of a node's models and their backends, as the rest of the gateway uses it."""

import asyncio
import contextlib
import math
import time

import structlog

from gateway.backend.tasks import Tasks
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from gateway.core.model import OnProgress
from gateway.core.status import FleetStatus, State
from gateway.fleet.base import removed
from gateway.fleet.demand import Demand
from gateway.library.store import Store
from gateway.node.catalog import Catalog
from gateway.node.entry import Entry
from gateway.node.lease import Pausable, PoolLease
from gateway.node.report import report
from gateway.node.rollout import Rollout, file_replaced
from gateway.node.scheduling.entities import Replica, Ticket
from gateway.node.scheduling.evict import free_beside
from gateway.node.scheduling.scheduler import Rules, Scheduler
from gateway.node.supervisor import Supervisor
from gateway.placement.allot import MAX_CLAIMS
from gateway.placement.place import HOST
from gateway.placement.planning import with_lifetime
from gateway.promptcache.cache import PromptCache
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics

log = structlog.get_logger()
BUSY_TICK, IDLE_TICK, TICK_PER_MODEL = 0.05, 0.5, 0.002
DESCRIBE_SECONDS = 15


class Pool:
    """Tells the scheduler of requests and configs, and does as it commands. `variants` makes it a `Fleet`."""

    def __init__(self, settings: Settings, store: Store, metrics: Metrics, journal: Journal) -> None:
        self.settings, self.metrics, self.journal = settings, metrics, journal
        self.tasks = Tasks()
        self.scheduler = Scheduler(self, time.monotonic, Rules())
        self.rollout = Rollout(self)
        self.catalog = Catalog(store, settings, self.rollout.deploy)
        self.catalog.on_refused = self.rollout.note_refusal
        self.prompt_cache = PromptCache(settings, self._spare_memory, metrics)
        self.supervisor = Supervisor(self, store.answers)
        self.pausable: Pausable = {}
        self.changed = asyncio.Event()  # wakes the scheduler
        self.review_due, self._reviewed = asyncio.Event(), asyncio.Event()
        self._waiting: dict[Ticket, asyncio.Future[PoolLease]] = {}

    # The fleet, as the pipeline sees it.

    async def start(self, on_progress: OnProgress | None = None) -> None:
        self.catalog.on_progress = on_progress
        self.configure(self.settings)
        self.tasks.spawn(self._reconcile_forever())
        self.tasks.spawn(self.prompt_cache.tidy_forever())
        self.tasks.spawn(self.supervisor.watch_devices())
        self.tasks.spawn(self._review_forever())
        self.tasks.spawn(self._watch_engines())

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.prompt_cache.configure(settings)
        self.scheduler.rules = Rules(settings.max_loaded, settings.limits.queue, settings.timeouts.queue)
        for name in self.catalog.configure(settings):
            self.scheduler.remove(name, removed(name))
            self.supervisor.forget(name)
        self.rollout.follow_changes()
        for name, entry in self.catalog.entries.items():
            self.metrics.declare(name)
            given = entry.model.settings
            if entry.plan:
                entry.plan = with_lifetime(entry.plan, given)
                deployment = self.scheduler.deployments.get(name)
                if deployment and self.rollout.entries[deployment] is entry:
                    self.scheduler.adjust(entry.plan)
                else:  # a change was taken back
                    self.rollout.deploy(entry)
            elif given.loads_at_start or name in self.scheduler.deployments:
                self.tasks.spawn(self._prepare(entry))
        self._isolate()
        self._reviewed.clear()
        self.review_due.set()
        self.update_usable()

    async def lease(self, model: str, demand: Demand, ahead: bool = False) -> PoolLease:
        if demand.arrived <= (await self.catalog.prepared(model)).void_until:
            raise file_replaced(model)
        ticket = Ticket(model, demand)
        granted: asyncio.Future[PoolLease] = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = granted
        self.scheduler.submit(ticket, ahead)
        if not granted.done():
            self.changed.set()
        try:
            return await granted
        except BaseException:
            self._waiting.pop(ticket, None)
            self.scheduler.release(ticket)
            raise

    def up_since(self, model: str) -> float:
        deployment = self.scheduler.deployments.get(model)
        for replica in deployment.replicas if deployment else ():
            if deployment and replica.ready_at is not None:
                return deployment.ready_at
        return math.inf

    def spare_slots(self, model: str) -> int | None:
        if model in self.scheduler.deployments:
            return self.scheduler.spare_slots(model)
        if (entry := self.catalog.entries.get(model)) and not entry.preparing:
            self.tasks.spawn(self._prepare(entry))
        return None

    async def unload(self, model: str) -> None:
        """Returns once its idle replicas are gone. Busy ones follow when their requests end."""
        self.scheduler.unload(model)
        for replica, instance in list(self.supervisor.instances.items()):
            if replica.deployment.plan.name == model and replica.state is State.STOPPING:
                await instance.ended.wait()

    async def clear_cache(self, model: str | None, key: str | None) -> int:
        known = model and self.settings.names.exact(model)  # a removed model may have states too
        return await self.prompt_cache.clear(self.settings.base_of(known) if known else model, key)

    def status(self) -> FleetStatus:
        return report(self.catalog, self.scheduler, self.supervisor, self.prompt_cache)

    async def described(self) -> None:
        if len(self.catalog.entries) <= MAX_CLAIMS:  # a larger library fills in as it is read
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DESCRIBE_SECONDS):
                    await self._reviewed.wait()

    async def settled(self) -> dict[str, str]:
        return await self.rollout.settled()

    async def close(self) -> None:
        self.catalog.close()
        await self.prompt_cache.close()
        await self.tasks.cancel()

    # The scheduler's commands.

    def launch(self, replica: Replica) -> None:
        self.supervisor.launch(replica)

    def stop(self, replica: Replica) -> None:
        self.supervisor.instances[replica].stopping.set()

    def evicted(self, model: str) -> None:
        self.metrics.evictions.labels(model).inc()
        log.info("model evicted", model=model)

    def grant(self, ticket: Ticket) -> None:
        assert ticket.replica is not None
        if not (granted := self._waiting.pop(ticket)).cancelled():
            instance = self.supervisor.instances[ticket.replica]
            granted.set_result(PoolLease(self, ticket, ticket.replica, instance))

    def refuse(self, ticket: Ticket, error: GatewayError) -> None:
        if not (granted := self._waiting.pop(ticket)).cancelled():
            granted.set_exception(error.with_details())

    def pause(self, ticket: Ticket, reason: str) -> None:
        lease, task = self.pausable.pop(ticket)
        lease.paused_for = reason
        task.cancel()

    # Work that belongs to no request.

    def update_usable(self) -> None:
        self.scheduler.usable = self.catalog.usable
        self.prompt_cache.memory.trim()
        self.changed.set()

    def _isolate(self) -> None:
        """Replaces the processes that were started for one owner of prompts, once there are several."""
        for replica, instance in list(self.supervisor.instances.items()):
            if self.prompt_cache.isolates and instance.setup.shared and replica.state is State.READY:
                self.rollout.deploy(self.rollout.entries[replica.deployment])

    def _spare_memory(self) -> int:
        return max(free_beside(self.scheduler.replicas, self.scheduler.usable).get(HOST, 0), 0)

    async def _watch_engines(self) -> None:
        """Takes up an engine that was installed or chosen, and files that a refused change waits for."""
        while True:
            await asyncio.sleep(1)
            if self.catalog.is_stale():
                Pool.configure(self, self.settings)

    async def _prepare(self, entry: Entry) -> None:
        """Gets a preloaded or changed model ready; a preloaded one is tried until it is."""
        name, delay = entry.model.name, 1.0
        while self.catalog.entries.get(name) is entry:
            try:
                await self.catalog.prepared(name)
                return
            except GatewayError as error:
                self.metrics.loads.labels(name, "error").inc()
                self.journal.note("load_failure", name, error.code, error.message)
                self.scheduler.remove(name, error)
            if not entry.model.settings.loads_at_start:
                return
            await asyncio.sleep(delay := min(delay * 2, 60))

    async def _reconcile_forever(self) -> None:
        last_thorough = 0.0
        while True:
            self.changed.clear()
            # Walking every model at each event would make loading many of them quadratic.
            pause = min(max(len(self.scheduler.deployments) * TICK_PER_MODEL, BUSY_TICK), IDLE_TICK)
            if thorough := time.monotonic() - last_thorough >= pause:
                last_thorough = time.monotonic()
            self.scheduler.reconcile(thorough)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BUSY_TICK if self._waiting or not thorough else IDLE_TICK):
                    await self.changed.wait()

    async def _review_forever(self) -> None:
        while await self.review_due.wait():
            self.review_due.clear()
            settings = self.settings
            await self.catalog.review()
            if settings is self.settings:
                self._reviewed.set()
