"""Wires the layers into one gateway."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator

import structlog
from aiohttp import web

from gateway.accounts.key_store import KeyStore
from gateway.accounts.ledger import Ledger, usage_store
from gateway.api import ollama, ui
from gateway.api.door.call import Route
from gateway.api.door.edge import Edge
from gateway.api.routes import inference, openapi, requests, translated, usage
from gateway.api.routes.admin import AdminRoutes
from gateway.api.routes.keys import KeyRoutes
from gateway.api.routes.status import StatusRoutes
from gateway.api.stored.turns import Turns
from gateway.checks.cache import VerdictCache
from gateway.checks.checker import Checker
from gateway.checks.sandbox.sandbox import Sandbox
from gateway.config.keyring import Keyring
from gateway.config.load import ENV_KEYS, ConfigError, Sources, check_exposure
from gateway.config.settings import Settings
from gateway.config.watch import changes
from gateway.core.model import OnProgress
from gateway.fleet.base import Fleet
from gateway.fleet.blame import Quarantine
from gateway.library.store import Store
from gateway.node.variants import PoolWithVariants
from gateway.pipeline import FrontPipeline, NodePipeline, Pipeline
from gateway.telemetry.history import TrafficHistory
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observer import Observer
from gateway.telemetry.recent import RecentRequests
from gateway.telemetry.sinks import JournalSink, LogSink, MetricsSink
from gateway.telemetry.tracing import trace_sinks

log = structlog.get_logger()
_NEED_RESTART = ("host", "port", "tls", "log_level", "kubernetes", "state", "prompt_cache")


class Gateway:
    def __init__(
        self, settings: Settings, sources: Sources | None = None, store: Store | None = None
    ) -> None:
        self.settings, self._sources = settings, sources
        self._keyring, self._keys = Keyring(settings), KeyStore(settings.state, self._apply)
        withhold_keys(settings)
        self.metrics, self.journal, self.history = Metrics(), Journal(), TrafficHistory()
        self.recent, self.ledger = RecentRequests(), Ledger(usage_store(settings.state), self.journal)
        sinks = [MetricsSink(self.metrics), JournalSink(self.journal), LogSink(), self.recent, self.ledger]
        self.observer = Observer([*sinks, self.history, *trace_sinks(os.environ)], not settings.is_front)
        self._sandbox, self._turns = Sandbox(), Turns(lambda: self.settings)
        verdicts = VerdictCache(settings.limits.verdict_cache, self.metrics.count_verdict)
        self.fleet, self.pipeline = self._role(store, Checker(self._sandbox, verdicts))
        self.edge = Edge(settings, self.observer, self.ledger, self.fleet.names)
        self.metrics.in_flight.set_function(lambda: self.edge.in_flight)
        self.metrics.recent_requests.set_function(lambda: len(self.recent))
        self.metrics.state_up.set_function(lambda: not self.ledger.problem)
        self.metrics.usage_unsaved.set_function(lambda: self.ledger.unsaved_rows)
        self.metrics.body_bytes.set_function(lambda: self.edge.bodies.share.used)
        self.metrics.bodies_waiting.set_function(lambda: self.edge.bodies.share.waiting)
        self.metrics.stored_bytes.set_function(lambda: self._turns.bytes)
        self.metrics.verdict_bytes.set_function(lambda: verdicts.bytes)
        self.metrics.checks_waiting.set_function(lambda: self._sandbox.waiting)
        self.metrics.watch(self.fleet.status)

    def routes(self) -> list[Route]:
        status = StatusRoutes(self.fleet, self.edge, self.metrics, self.journal, self.observer, self.history)
        routes = [
            *inference.routes(self.pipeline),
            *translated.routes(self.pipeline, self._turns),
            *ollama.routes(self.pipeline, self.fleet),
            *status.routes(),
            *requests.routes(self.recent, of_nodes=self.settings.is_front),
            *AdminRoutes(self.fleet, self.pipeline, self.reload).routes(),
            *KeyRoutes(self._keys, self.edge.access).routes(),
            *usage.routes(self.ledger, self.edge.access),
            *ui.routes(self.edge.access),
        ]
        return [*routes, openapi.route(routes)]

    def application(self) -> web.Application:
        return self.edge.application(self.routes())

    @contextlib.asynccontextmanager
    async def running(self, on_progress: OnProgress | None = None) -> AsyncIterator[None]:
        self.metrics.tasks.set_function(lambda: len(asyncio.all_tasks()))
        await self._keys.start()
        self._warn_if_closed()
        await self.fleet.start(on_progress)
        watcher = asyncio.create_task(self._follow_config())
        sampler = asyncio.create_task(self.history.sample_forever(self.observer))
        try:
            async with self.ledger.running(self.observer.catch_up), self._turns.running():
                yield
        finally:
            watcher.cancel()
            sampler.cancel()
            await self._keys.aclose()
            await self.fleet.close()
            await self._sandbox.close()
            await asyncio.to_thread(self.observer.close)

    def reload(self) -> str | None:
        """Applies the config as it now is. A faulty one can only revoke, and its faults are returned."""
        try:
            settings = self._reread()
        except ConfigError as error:
            assert self._sources is not None
            self.edge.configure(self._keys.joined(self._keyring.revoke(self._sources)))
            self.metrics.reloads.labels("error").inc()
            self.metrics.config_valid.set(0)
            self.journal.note("config", "", "invalid_config", str(error))
            self.journal.config_error = str(error)
            log.error("config ignored", reason=str(error))
            self._warn_if_closed()
            return str(error)
        self.settings = settings
        withhold_keys(settings)
        self._apply()
        self.metrics.reloads.labels("ok").inc()
        self.metrics.config_valid.set(1)
        self.journal.config_error = None
        log.info("config reloaded", models=len(settings.models), keys=len(settings.api_keys))
        return None

    def _apply(self) -> None:
        """Puts the config into force, together with the keys that were made by command or API."""
        self.edge.configure(self._keys.joined(self._keyring.in_force))
        self.fleet.configure(self._keys.joined(self.settings))
        self._warn_if_closed()

    def _warn_if_closed(self) -> None:
        if self.edge.access.is_closed:
            log.warning("no key is left, so every caller is refused; add one, or set `allow_keyless: true`")

    def _role(self, store: Store | None, checker: Checker) -> tuple[Fleet, Pipeline]:
        suspects = Quarantine(lambda: self.settings.timeouts.quarantine, time.monotonic)
        self.metrics.quarantined.set_function(lambda: suspects.quarantined)
        if self.settings.is_front:
            from gateway.cluster.front import Front  # it brings numpy, which a node does without

            front = Front(self.settings, self.metrics, self.journal)
            return front, FrontPipeline(front, checker, suspects)
        pool = PoolWithVariants(self.settings, store or Store(), self.metrics, self.journal)
        return pool, NodePipeline(pool, checker, suspects)

    def _reread(self) -> Settings:
        if self._sources is None:
            return self.settings
        old, new = self.settings, self._sources.load()
        if old.models and not new.model_fields_set - {*ENV_KEYS, *self._sources.flags}:
            raise ConfigError(f"{self._sources.file}: it is empty")
        if new.is_front != old.is_front:
            raise ConfigError(f"{self._sources.file}: changing between node and front needs a restart")
        if missing := sorted(new.missing_files.items() - old.missing_files.items()):
            raise ConfigError(f"{self._sources.file}: {missing[0][0]}: there is no file {missing[0][1]}")
        changed = [key for key in _NEED_RESTART if getattr(new, key) != getattr(old, key)]
        resized = ["limits.verdict_cache"] if new.limits.verdict_cache != old.limits.verdict_cache else []
        if changed or resized:
            log.warning("these keys take effect at the next start", keys=changed + resized)
        new = new.model_copy(update={key: getattr(old, key) for key in changed})
        check_exposure(self._keys.joined(new))
        return self._keyring.accept(new, self._sources.file)

    async def _follow_config(self) -> None:
        if (sources := self._sources) and (file := sources.file):
            async for _ in changes(lambda: [file, *self.settings.watched_paths, *sources.named_files]):
                try:
                    self.reload()
                except Exception:  # or no later change would be followed
                    log.exception("reload failed")


def withhold_keys(settings: Settings) -> None:
    """No child process inherits a variable that holds a key. A reload reads the copy in `Sources`."""
    of_servers = [model.api_key_env for model in settings.models.values()]
    for name in filter(None, [key.key_env for key in settings.api_keys] + of_servers):
        os.environ.pop(name, None)
