"""A node's fleet. It carries out the scheduler's commands, and tells it what happened."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakKeyDictionary

import structlog

from gateway.backend.http import TransportError
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Kind, OnProgress
from gateway.core.names import Names
from gateway.core.status import BackendLog, FleetStatus, State
from gateway.core.usage import Usage
from gateway.fleet.base import Allowed, Lease, Model, removed
from gateway.fleet.blame import Cause, Fault
from gateway.fleet.demand import Demand
from gateway.library.store import Store
from gateway.node.catalog import Catalog
from gateway.node.changes import check_answer
from gateway.node.entry import Entry
from gateway.node.instances import (
    FileReplaced,
    Instance,
    LoadFailed,
    LocalInstance,
    OutOfMemory,
    RemoteInstance,
)
from gateway.node.report import report
from gateway.node.scheduling.entities import Capacity, Deployment, Replica, Ticket
from gateway.node.scheduling.evict import free_beside
from gateway.node.scheduling.scheduler import Rules, Scheduler
from gateway.placement.allot import MAX_CLAIMS
from gateway.placement.devices import host_cores
from gateway.placement.place import HOST
from gateway.placement.planning import with_lifetime
from gateway.placement.tuning import drafted
from gateway.promptcache.cache import PromptCache
from gateway.promptcache.manager import READ_ANEW, Turn
from gateway.promptcache.slots import Prompt
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics

log = structlog.get_logger()
BUSY_TICK, IDLE_TICK, TICK_PER_MODEL = 0.05, 0.5, 0.002
RESURVEY_SECONDS = 30
DESCRIBE_SECONDS = 15
SETTLE_SECONDS = 30
SHRINKS = 5  # in a row, of a model whose loads run out of memory


class PoolLease(Lease):
    def __init__(self, pool: "Pool", ticket: Ticket, replica: Replica, instance: Instance) -> None:
        self._pool, self._ticket, self._replica, self._instance = pool, ticket, replica, instance
        self.backend, self.name = instance.backend, replica.id
        self._slots = pool.prompt_cache.managers.get(self.backend)

    async def take_slot(self, describe: Callable[[], Prompt]) -> None:
        isolates = self._pool.prompt_cache.isolates
        if self._slots:
            prompt = describe()
            self.turn = Turn(prompt._replace(spreads=False) if isolates else prompt)
            await self._slots.begin(self.turn)
        elif isolates and self._instance.address:
            self.turn = Turn(Prompt(""), READ_ANEW)

    def release(self, usage: Usage | None = None) -> None:
        if self._slots and self.turn:
            self._slots.end(self.turn, usage)
        marks, deployment = self._ticket.demand.marks, self._replica.deployment
        if usage and marks and usage.prompt_seconds and (evaluated := usage.prompt - usage.cached) >= 32:
            sample = usage.prompt_seconds / evaluated * usage.prompt / marks[-1].size
            deployment.seconds_per_byte += (sample - deployment.seconds_per_byte) / 4
        if usage and self._ticket.slots:
            self._pool.entry_of(deployment).speedometer.note(usage)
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
        if (
            instance.failure is None
            and (found := await instance.diagnose(stalled))
            and not instance.stopping.is_set()
        ):
            instance.failure = instance.failure or found
            if not instance.ended.is_set():
                self._pool.scheduler.condemn(self._replica)
        if instance.failure is None:
            return Fault(Cause.LOST if reached else Cause.OUTSIDE, False, "the connection to it was cut")
        cause, detail = instance.failure
        if instance.witnesses is None:
            instance.witnesses = len(self._replica.tickets)
        return Fault(
            cause if reached else Cause.OUTSIDE, instance.witnesses == 1, detail, instance.pid is not None
        )


class Pool:
    def __init__(self, settings: Settings, store: Store, metrics: Metrics, journal: Journal) -> None:
        self._settings, self._metrics, self._journal = settings, metrics, journal
        self._answers = store.answers
        self.scheduler = Scheduler(self, time.monotonic, Rules())
        self.catalog = Catalog(store, settings, self._deploy)
        self.catalog.on_refused = self._note_refusal
        self._staged: dict[Entry, Deployment] = {}  # on trial beside their models
        self._entries: WeakKeyDictionary[Deployment, Entry] = WeakKeyDictionary()
        self._instances: dict[Replica, Instance] = {}
        self._waiting: dict[Ticket, asyncio.Future[PoolLease]] = {}
        self.pausable: dict[Ticket, tuple[PoolLease, asyncio.Task[Any]]] = {}
        self.prompt_cache = PromptCache(settings, self._spare_memory, metrics)
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._been_up: set[str] = set()
        self._failed: dict[str, dict[str, BackendLog]] = {}  # by model and replica
        self._review_due, self._reviewed = asyncio.Event(), asyncio.Event()
        self._moves = 0  # starts, loads and exits so far

    # The fleet, as the pipeline sees it.

    async def start(self, on_progress: OnProgress | None = None) -> None:
        self.catalog.on_progress = on_progress
        self.configure(self._settings)
        self._spawn(self._reconcile_forever())
        self._spawn(self.prompt_cache.tidy_forever())
        self._spawn(self._watch_devices())
        self._spawn(self._review_forever())
        self._spawn(self._watch_engines())

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self.prompt_cache.configure(settings)
        self.scheduler.rules = Rules(settings.max_loaded, settings.limits.queue, settings.timeouts.queue)
        for name in self.catalog.configure(settings):
            self.scheduler.remove(name, removed(name))
            self._been_up.discard(name)
            self._failed.pop(name, None)
        for entry in [each for each in self._staged if not self.catalog.change_to(each)]:
            self.scheduler.withdraw(self._staged.pop(entry))
        for name, change in self.catalog.changes.items():
            if change.on_trial and not change.new.preparing and self.catalog.entries[name] is change.old:
                self._spawn(self._prepare_change(change.new))
        for name, entry in self.catalog.entries.items():
            self._metrics.declare(name)
            given = entry.model.settings
            if entry.plan:
                entry.plan = with_lifetime(entry.plan, given)
                if (deployment := self.scheduler.deployments.get(name)) and self._entries[
                    deployment
                ] is entry:
                    self.scheduler.adjust(entry.plan)
                else:  # a change was taken back
                    self._deploy(entry)
            elif given.loads_at_start or name in self.scheduler.deployments:
                self._spawn(self._prepare(entry))
        self._isolate()
        self._reviewed.clear()
        self._review_due.set()
        self._update_usable()

    def entry_of(self, deployment: Deployment) -> Entry:
        return self._entries[deployment]

    def names(self) -> Names:
        return self.catalog.names

    async def resolve(self, name: str | None, kind: Kind | None, allowed: Allowed) -> Model:
        return await self.catalog.resolve(name, kind, allowed)

    async def lease(self, model: str, demand: Demand, ahead: bool = False) -> PoolLease:
        if demand.arrived <= (await self.catalog.prepared(model)).void_until:
            raise _replaced(model)
        ticket = Ticket(model, demand)
        granted: asyncio.Future[PoolLease] = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = granted
        self.scheduler.submit(ticket, ahead)
        if not granted.done():
            self._changed.set()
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

    async def unload(self, model: str) -> None:
        """Returns once its idle replicas are gone. Busy ones follow when their requests end."""
        self.scheduler.unload(model)
        for replica, instance in list(self._instances.items()):
            if replica.deployment.plan.name == model and replica.state is State.STOPPING:
                await instance.ended.wait()

    async def clear_cache(self, model: str | None, key: str | None) -> int:
        known = model and self._settings.names.exact(model)  # a removed model may have states too
        return await self.prompt_cache.clear(self._settings.base_of(known) if known else model, key)

    async def pull(self, name: str, on_progress: OnProgress) -> None:
        await self.catalog.pull(name, on_progress)

    def logs(self, model: str) -> list[BackendLog]:
        running = [
            BackendLog(replica.id, instance.pid, True, instance.log_lines())
            for replica, instance in self._instances.items()
            if replica.deployment.plan.name == model and instance.pid
        ]
        return [*self._failed.get(model, {}).values(), *running]

    def status(self) -> FleetStatus:
        return report(self.catalog, self.scheduler, self._instances, self._been_up, self.prompt_cache)

    async def described(self) -> None:
        if len(self.catalog.entries) <= MAX_CLAIMS:  # a larger library fills in as it is read
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._reviewed.wait(), DESCRIBE_SECONDS)

    async def settled(self) -> dict[str, str]:
        catalog, give_up = self.catalog, time.monotonic() + SETTLE_SECONDS
        while time.monotonic() < give_up and any(
            each.on_trial and (catalog.entries[name] is each.old or not each.new.plan)
            for name, each in catalog.changes.items()
        ):
            await asyncio.sleep(BUSY_TICK)
        return {name: each.refusal for name, each in catalog.changes.items() if each.refusal}

    async def close(self) -> None:
        self.catalog.close()
        await self.prompt_cache.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    # The scheduler's commands.

    def launch(self, replica: Replica) -> None:
        entry = self._entries[replica.deployment]
        settings = entry.model.settings
        instance: Instance
        self.prompt_cache.memory.trim()
        if entry.launches:
            launch = entry.launch_on(replica.shares)
            threads = self._threads(entry) if launch.computes_on_host else None
            instance = LocalInstance(
                launch,
                self.catalog.hardware,
                self._settings.folder,
                threads,
                self._answers,
                self.prompt_cache,
            )
        else:
            instance = RemoteInstance(settings.urls[replica.index], settings, self._settings.timeouts.stall)
        self._instances[replica] = instance
        entry.processes += 1
        self._spawn(self._live(replica, instance, entry))

    def stop(self, replica: Replica) -> None:
        self._instances[replica].stopping.set()

    def evicted(self, model: str) -> None:
        self._metrics.evictions.labels(model).inc()
        log.info("model evicted", model=model)

    def grant(self, ticket: Ticket) -> None:
        assert ticket.replica is not None
        if not (granted := self._waiting.pop(ticket)).cancelled():
            granted.set_result(PoolLease(self, ticket, ticket.replica, self._instances[ticket.replica]))

    def refuse(self, ticket: Ticket, error: GatewayError) -> None:
        if not (granted := self._waiting.pop(ticket)).cancelled():
            granted.set_exception(error.with_details())

    def pause(self, ticket: Ticket, reason: str) -> None:
        lease, task = self.pausable.pop(ticket)
        lease.paused_for = reason
        task.cancel()

    # Work that belongs to no request.

    def _deploy(self, entry: Entry) -> None:
        assert entry.plan is not None
        self._update_usable()
        if self.catalog.change_to(entry) and not self._takes_its_place(entry):
            return
        for ticket in list(self.scheduler.queues.get(entry.plan.name, ())):
            if ticket.demand.arrived <= entry.void_until:
                self.scheduler.release(ticket)
                self.refuse(ticket, _replaced(ticket.model))
        self._entries[self.scheduler.deploy(entry.plan)] = entry
        self._review_due.set()

    def _isolate(self) -> None:
        """Replaces the processes that were started for one owner of prompts, once there are several."""
        for replica, instance in list(self._instances.items()) if self.prompt_cache.isolates else ():
            if instance.setup.shared and replica.state is State.READY:
                self._deploy(self._entries[replica.deployment])

    def _spare_memory(self) -> int:
        return max(free_beside(self.scheduler.replicas, self.scheduler.usable).get(HOST, 0), 0)

    def _takes_its_place(self, entry: Entry, beside: bool = True) -> bool:
        """Begins the trial of a change. False if that runs beside the old entry, or is refused."""
        change = self.catalog.change_to(entry)
        assert change is not None and entry.plan is not None
        waits = self.catalog.entries[entry.model.name] is change.old
        if lack := self.scheduler.lack_of_room(entry.plan):
            self.catalog.refuse(change, lack.message)
        elif waits and change.old.serving and beside and self._stage(entry, Deployment.of(entry.plan)):
            return False
        elif waits and change.old.serving and not change.can_return:
            reason = "there is no room to try it, and the old files are gone. Unload the model to take it up"
            self.catalog.refuse(change, reason)
        else:
            self.catalog.switch_to(entry)
        return self.catalog.entries[entry.model.name] is entry

    def _stage(self, entry: Entry, deployment: Deployment) -> bool:
        self._entries[deployment] = entry
        if started := self.scheduler.stage(deployment):
            self._staged[entry] = deployment
        return started

    def _note_refusal(self, name: str, reason: str) -> None:
        self._journal.note("config", name, "change_refused", reason)
        log.error("change refused, so the model runs as before", model=name, reason=reason)

    async def _prepare_change(self, entry: Entry) -> None:
        with contextlib.suppress(GatewayError):  # which its change keeps
            await self.catalog.renew(entry)

    async def _watch_engines(self) -> None:
        """Takes up an engine that was installed or chosen, and files that a refused change waits for."""
        while True:
            await asyncio.sleep(1)
            if self.catalog.is_stale():
                Pool.configure(self, self._settings)

    def _threads(self, entry: Entry) -> int | None:
        """Its share of the cores, among the backends on the CPU that run or are about to. None for all."""

        def runs_on_host(other: Entry) -> bool:
            settings = other.model.settings
            if not (settings.source and (other is entry or other.processes or settings.loads_at_start)):
                return False
            return other.launches[0].computes_on_host if other.launches else not self.catalog.hardware.gpus

        rivals = [
            each.model.settings.replicas for each in self.catalog.entries.values() if runs_on_host(each)
        ]
        count = sum(sorted(rivals, reverse=True)[: self._settings.max_loaded])
        return max(host_cores() // count, 1) if count > 1 else None

    async def _prepare(self, entry: Entry) -> None:
        """Gets a preloaded or changed model ready; a preloaded one is tried until it is."""
        name, delay = entry.model.name, 1.0
        while self.catalog.entries.get(name) is entry:
            try:
                await self.catalog.prepared(name)
                return
            except GatewayError as error:
                self._metrics.loads.labels(name, "error").inc()
                self._journal.note("load_failure", name, error.code, error.message)
                self.scheduler.remove(name, error)
            if not entry.model.settings.loads_at_start:
                return
            await asyncio.sleep(delay := min(delay * 2, 60))

    async def _live(self, replica: Replica, instance: Instance, entry: Entry) -> None:
        model, error, by_chance = entry.model, None, False
        self._moves += 1
        try:
            if await self._load(replica, instance, entry):
                entry.serving, entry.shrinks = entry.serving + 1, 0
                try:
                    await instance.serve()
                finally:
                    entry.serving -= 1
        except LoadFailed as failure:
            if await self._mend(replica, instance, entry, failure):
                log.warning("load will be tried again", replica=replica.id, reason=str(failure))
                return
            if change := self.catalog.change_to(entry):
                self.catalog.refuse(change, str(failure), loaded=True)
            error = GatewayError(Code.MODEL_UNAVAILABLE, f"model '{model.name}' failed to load: {failure}")
            by_chance = failure.by_chance
            self._metrics.loads.labels(model.name, "error").inc()
            self._journal.note("load_failure", model.name, error.code, str(failure))
            log.error("load failed", replica=replica.id, reason=str(failure))
        finally:
            if instance.failure:
                instance.witnesses = instance.witnesses or len(replica.tickets)
                self.scheduler.condemn(replica)
                self._metrics.restarts.labels(model.name, instance.failure[0]).inc()
                self._journal.note("crash", model.name, *instance.failure)
                log.warning(
                    "backend failed",
                    replica=replica.id,
                    cause=instance.failure[0],
                    detail=instance.failure[1],
                )
            await instance.end()
            if (error or instance.failure) and instance.pid:
                last_words = BackendLog(replica.id, instance.pid, False, instance.log_lines())
                self._failed.setdefault(model.name, {})[replica.id] = last_words
            del self._instances[replica]
            entry.processes -= 1
            self.scheduler.gone(replica, error, by_chance)
            self._moves += 1
            self._changed.set()
            if self.catalog.outdated(entry):
                self._review_due.set()

    async def _mend(self, replica: Replica, instance: Instance, entry: Entry, failure: LoadFailed) -> bool:
        """Whether the next try will be a different one: of the new file, in more room, or smaller."""
        await instance.end()
        if staged := self._staged.pop(entry, None):
            self.scheduler.withdraw(staged)
        if instance.launch and instance.launch.mtp and not failure.by_chance:
            return await self.catalog.leave_out_mtp(entry)
        if staged and isinstance(failure, OutOfMemory) and self.catalog.change_to(entry):
            if self._takes_its_place(entry, beside=False):
                self._deploy(entry)
            return True
        if isinstance(failure, FileReplaced):
            with contextlib.suppress(GatewayError):
                await self.catalog.renew(entry)
            return entry.error is None
        if not isinstance(failure, OutOfMemory):
            return False
        others = (each.shares for each in self.scheduler.replicas if each is not replica)
        self.catalog.hardware.correct(await self.catalog.hardware.read_free(), others)
        self._update_usable()
        if instance.stopping.is_set() or self.scheduler.ran_out(replica):
            return True
        entry.shrinks += 1
        return entry.shrinks <= SHRINKS and await self.catalog.shrink(entry, replica.shares)

    async def _load(self, replica: Replica, instance: Instance, entry: Entry) -> bool:
        """False if it was told to stop first."""
        model, started, limit = entry.model, time.monotonic(), self._settings.timeouts.load

        async def load() -> None:
            if not entry.replaced:
                await instance.load(model.replicas.get(instance.address))
            if entry.replaced:
                raise FileReplaced
            if instance.launch and self.catalog.change_to(entry):
                try:
                    await check_answer(instance.backend.endpoint, instance.launch.model.card.kind, limit)
                except (TransportError, GatewayError, ValueError) as error:
                    raise LoadFailed(f"it loads, but fails a small request: {error}") from None
            model.learn(instance.address, instance.backend.capabilities)

        loading, stop = asyncio.create_task(load()), asyncio.create_task(instance.stopping.wait())
        model.loading.add(loading)
        model.load_began = started
        try:
            await asyncio.wait([loading, stop], timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        finally:
            model.loading.remove(loading)
            stop.cancel()
            unfinished = loading.cancel()
        if unfinished and not instance.stopping.is_set():
            raise LoadFailed(f"it was not up within {limit:g} s (`timeouts.load`)")
        if unfinished:
            return False
        try:
            loading.result()
        except LoadFailed:
            raise
        except Exception as error:  # or the load would be started again and again, while its requests wait
            log.exception("a load failed in an unforeseen way", replica=replica.id)
            raise LoadFailed(str(error) or type(error).__name__) from error
        capabilities = instance.backend.capabilities
        shared_tokens = capabilities.kv_tokens or capabilities.n_ctx if capabilities.shared_kv else None
        if shared_tokens and instance.launch:  # drafted tokens take room too, until they are rejected
            shared_tokens -= min((capabilities.slots - 1) * drafted(instance.launch), shared_tokens // 2)
        capacity = Capacity(capabilities.slots, shared_tokens, instance.address)
        entry.proven = True
        if replica.state is State.STARTING and (change := self.catalog.change_to(entry)):
            self.catalog.accept(change)
            if staged := self._staged.pop(entry, None):
                self.scheduler.promote(staged)
        if instance.setup.shared and self.prompt_cache.isolates and replica.state is State.STARTING:
            self._deploy(entry)  # a key was added while it loaded
        self.scheduler.ready(replica, capacity, instance.taken(replica.shares))
        if instance.setup.ram and replica.shares:  # not in its layout: each load takes what is spare then
            replica.shares = replica.shares | {HOST: replica.shares.get(HOST, 0) + instance.setup.ram}
        self._been_up.add(model.name)
        self._moves += 1
        self._changed.set()
        self._metrics.loads.labels(model.name, "ok").inc()
        seconds = model.load_seconds = round(time.monotonic() - started, 2)
        log.info(
            "backend ready", replica=replica.id, pid=instance.pid, context=capabilities.n_ctx, seconds=seconds
        )
        return True

    async def _reconcile_forever(self) -> None:
        last_thorough = 0.0
        while True:
            self._changed.clear()
            # Walking every model at each event would make loading many of them quadratic.
            pause = min(max(len(self.scheduler.deployments) * TICK_PER_MODEL, BUSY_TICK), IDLE_TICK)
            if thorough := time.monotonic() - last_thorough >= pause:
                last_thorough = time.monotonic()
            self.scheduler.reconcile(thorough)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BUSY_TICK if self._waiting or not thorough else IDLE_TICK):
                    await self._changed.wait()

    async def _review_forever(self) -> None:
        while await self._review_due.wait():
            self._review_due.clear()
            settings = self._settings
            await self.catalog.review()
            if settings is self._settings:
                self._reviewed.set()

    async def _watch_devices(self) -> None:
        """Reads free GPU memory again after each load or exit, and now and then."""
        seen, read_at = 0, time.monotonic()
        while True:
            await asyncio.sleep(1)
            hardware, replicas = self.catalog.hardware, self.scheduler.replicas
            due = self._moves != seen or time.monotonic() - read_at > RESURVEY_SECONDS
            settled = not any(
                each.state in (State.STARTING, State.STOPPING, State.FAILED) for each in replicas
            )
            if len(hardware.devices) > 1 and due and settled:
                seen, read_at, revision = self._moves, time.monotonic(), hardware.revision
                listed = await hardware.read_free()
                if self._moves == seen:
                    hardware.correct(listed, (each.shares for each in replicas))
                    self._update_usable()
                if hardware.revision != revision:
                    self._review_due.set()

    def _update_usable(self) -> None:
        self.scheduler.usable = self.catalog.usable
        self.prompt_cache.memory.trim()
        self._changed.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task of the pool failed", exc_info=error)


def _replaced(name: str) -> GatewayError:
    message = f"the file of model '{name}' was replaced after this request was checked; send it again"
    return GatewayError(Code.MODEL_UNAVAILABLE, message, retry_after=1)
