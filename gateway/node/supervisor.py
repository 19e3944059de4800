"""The life of each replica: its load, another try if that can be mended, its service and its end."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING

import structlog

from gateway.backend.http import TransportError
from gateway.config.fields import scheme_of
from gateway.core.errors import Code, GatewayError
from gateway.core.status import BackendLog, State
from gateway.library.answers import ProbeCache
from gateway.library.models.modelfile import ADVICE
from gateway.node.changes import check_answer
from gateway.node.entry import Entry
from gateway.node.instances import (
    FileReplaced,
    Instance,
    LoadFailed,
    LocalInstance,
    OpenAIInstance,
    OutOfMemory,
    RemoteInstance,
)
from gateway.node.scheduling.entities import Capacity, Replica
from gateway.placement.devices import host_cores
from gateway.placement.place import HOST
from gateway.placement.tuning import drafted

if TYPE_CHECKING:
    from gateway.node.pool import Pool

log = structlog.get_logger()
RESURVEY_SECONDS = 30
_MOVING = (State.STARTING, State.STOPPING, State.FAILED)
SHRINKS = 5  # in a row, of a model whose loads run out of memory


class Supervisor:
    def __init__(self, pool: "Pool", answers: ProbeCache) -> None:
        self._pool, self._answers = pool, answers
        self._catalog, self._scheduler, self._cache = pool.catalog, pool.scheduler, pool.prompt_cache
        self.instances: dict[Replica, Instance] = {}
        self.been_up: set[str] = set()
        self._failed: dict[str, dict[str, BackendLog]] = {}  # by model and replica
        self._moves = 0  # starts, loads and exits so far

    def forget(self, model: str) -> None:
        self.been_up.discard(model)
        self._failed.pop(model, None)

    def logs(self, model: str) -> list[BackendLog]:
        running = [
            BackendLog(replica.id, instance.pid, True, instance.log_lines())
            for replica, instance in self.instances.items()
            if replica.deployment.plan.name == model and instance.pid
        ]
        return [*self._failed.get(model, {}).values(), *running]

    def launch(self, replica: Replica) -> None:
        entry = self._pool.rollout.entries[replica.deployment]
        model, settings = entry.model.settings, self._pool.settings
        instance: Instance
        self._cache.memory.trim()
        if entry.launches:
            launch = entry.launch_on(replica.shares)
            threads = self._threads(entry) if launch.computes_on_host else None
            hardware, folder = self._catalog.hardware, settings.folder
            instance = LocalInstance(launch, hardware, folder, threads, self._answers, self._cache)
        elif model.api == "openai":
            instance = OpenAIInstance(model.urls[replica.index], entry.model)
        else:
            instance = RemoteInstance(model.urls[replica.index], model, settings.timeouts.stall)
        self.instances[replica] = instance
        entry.processes += 1
        self._pool.tasks.spawn(self._live(replica, instance, entry))

    async def watch_devices(self) -> None:
        """Reads free GPU memory again after each load or exit, and now and then."""
        seen, read_at = 0, time.monotonic()
        while True:
            await asyncio.sleep(1)
            hardware, replicas = self._catalog.hardware, self._scheduler.replicas
            due = self._moves != seen or time.monotonic() - read_at > RESURVEY_SECONDS
            settled = {each.state for each in replicas}.isdisjoint(_MOVING)
            if len(hardware.devices) > 1 and due and settled:
                seen, read_at, revision = self._moves, time.monotonic(), hardware.revision
                listed = await hardware.read_free()
                if self._moves == seen:
                    hardware.correct(listed, (each.shares for each in replicas))
                    self._pool.update_usable()
                if hardware.revision != revision:
                    self._pool.review_due.set()

    def _threads(self, entry: Entry) -> int | None:
        """Its share of the cores, among the backends on the CPU that run or are about to. None for all."""

        def runs_on_host(other: Entry) -> bool:
            settings = other.model.settings
            if not (settings.source and (other is entry or other.processes or settings.loads_at_start)):
                return False
            return other.launches[0].computes_on_host if other.launches else not self._catalog.hardware.gpus

        entries = self._catalog.entries.values()
        rivals = [each.model.settings.replicas for each in entries if runs_on_host(each)]
        count = sum(sorted(rivals, reverse=True)[: self._pool.settings.max_loaded])
        return max(host_cores() // count, 1) if count > 1 else None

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
            if change := self._catalog.change_to(entry):
                self._catalog.refuse(change, str(failure), loaded=True)
            message = f"model '{model.name}' failed to load: {failure}"
            if scheme_of(model.settings.source or "") == "ollama" and not isinstance(failure, OutOfMemory):
                message += f"\nSome of Ollama's files run only in Ollama. {ADVICE}"
            error = GatewayError(Code.MODEL_UNAVAILABLE, message)
            by_chance = failure.by_chance
            self._pool.metrics.loads.labels(model.name, "error").inc()
            self._pool.journal.note("load_failure", model.name, error.code, str(failure), pid=instance.pid)
            log.error("load failed", replica=replica.id, reason=str(failure))
        finally:
            if instance.failure:
                instance.witnesses = instance.witnesses or len(replica.tickets)
                self._scheduler.condemn(replica)
                cause, detail = instance.failure
                self._pool.metrics.restarts.labels(model.name, cause).inc()
                self._pool.journal.note("crash", model.name, cause, detail, pid=instance.pid)
                log.warning("backend failed", replica=replica.id, cause=cause, detail=detail)
            await instance.end()
            if (error or instance.failure) and instance.pid:
                last_words = BackendLog(replica.id, instance.pid, False, instance.log_lines())
                self._failed.setdefault(model.name, {})[replica.id] = last_words
            del self.instances[replica]
            entry.processes -= 1
            self._scheduler.gone(replica, error, by_chance)
            self._moves += 1
            self._pool.changed.set()
            if self._catalog.outdated(entry):
                self._pool.review_due.set()

    async def _mend(self, replica: Replica, instance: Instance, entry: Entry, failure: LoadFailed) -> bool:
        """Whether the next try will be a different one: of the new file, in more room, or smaller."""
        await instance.end()
        staged = self._pool.rollout.withdraw(entry)
        if instance.launch and instance.launch.mtp and not failure.by_chance:
            return await self._catalog.leave_out_mtp(entry)
        if staged and isinstance(failure, OutOfMemory) and self._catalog.change_to(entry):
            if self._pool.rollout.takes_its_place(entry, beside=False):
                self._pool.rollout.deploy(entry)
            return True
        if isinstance(failure, FileReplaced):
            with contextlib.suppress(GatewayError):
                await self._catalog.renew(entry)
            return entry.error is None
        if not isinstance(failure, OutOfMemory):
            return False
        others = (each.shares for each in self._scheduler.replicas if each is not replica)
        self._catalog.hardware.correct(await self._catalog.hardware.read_free(), others)
        self._pool.update_usable()
        if instance.stopping.is_set() or self._scheduler.ran_out(replica):
            return True
        entry.shrinks += 1
        return entry.shrinks <= SHRINKS and await self._catalog.shrink(entry, replica.shares)

    async def _load(self, replica: Replica, instance: Instance, entry: Entry) -> bool:
        """False if it was told to stop first."""
        model, started, limit = entry.model, time.monotonic(), self._pool.settings.timeouts.load

        async def load() -> None:
            if not entry.replaced:
                await instance.load(model.replicas.get(instance.address))
            if entry.replaced:
                raise FileReplaced
            if instance.launch and self._catalog.change_to(entry):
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
        if replica.state is State.STARTING:
            self._pool.rollout.accept(entry)
        if instance.setup.shared and self._cache.isolates and replica.state is State.STARTING:
            self._pool.rollout.deploy(entry)  # a key was added while it loaded
        self._scheduler.ready(replica, capacity, instance.taken(replica.shares))
        if instance.setup.ram and replica.shares:  # not in its layout: each load takes what is spare then
            replica.shares = replica.shares | {HOST: replica.shares.get(HOST, 0) + instance.setup.ram}
        self.been_up.add(model.name)
        self._moves += 1
        self._pool.changed.set()
        self._pool.metrics.loads.labels(model.name, "ok").inc()
        seconds = model.load_seconds = round(time.monotonic() - started, 2)
        log.info(
            "backend ready", replica=replica.id, pid=instance.pid, context=capabilities.n_ctx, seconds=seconds
        )
        return True
