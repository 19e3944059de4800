"""A pool that also offers the added models, and variants: other names for its models' processes."""

import asyncio
import time
from dataclasses import replace

from gateway.config.settings import Settings
from gateway.core.model import Kind, OnProgress
from gateway.core.names import Names
from gateway.core.status import BackendLog, FleetStatus
from gateway.fleet.base import Allowed, Model, forbidden
from gateway.library.store import Store
from gateway.node.library import Library
from gateway.node.pool import Pool
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics


class PoolWithVariants(Pool):
    def __init__(self, settings: Settings, store: Store, metrics: Metrics, journal: Journal) -> None:
        self.library = Library(store, settings, self)
        super().__init__(settings, store, metrics, journal)
        self._names = self.library.offered.names

    async def start(self, on_progress: OnProgress | None = None) -> None:
        self.settings = self.library.configured  # with which the pool configures itself
        await super().start(on_progress)
        self.tasks.spawn(self._follow_library())

    def configure(self, settings: Settings) -> None:
        self.library.configure(settings)
        self._names = self.library.offered.names
        super().configure(self.library.offered.without_variants())
        self.library.claim()

    def fetch_later(self, name: str) -> None:
        """Downloads a model in the background. The status shows its progress, or its failure."""
        if entry := self.catalog.entries.get(self.names().exact(name) or ""):
            self.tasks.spawn(self._prepare(entry))

    def names(self) -> Names:
        return self._names

    def fallback_of(self, model: str) -> tuple[str, ...]:
        own = self.library.offered.models.get(model)
        return tuple(self._names.exact(each) or each for each in own.fallback) if own else ()

    async def resolve(self, name: str | None, kind: Kind | None, allowed: Allowed) -> Model:
        found = self._names.find(name) if name else None
        if found is None or not (settings := self.library.offered.models[found]).base:
            return await self.catalog.resolve(name, kind, allowed)
        if not allowed(found):
            raise forbidden(found)
        base = await self.catalog.resolve(self._base(found), kind, lambda _: True)
        return Model(found, settings, base.kind, pinned=base.pinned, base=base)

    def spare_slots(self, model: str) -> int | None:
        return super().spare_slots(self._base(model))

    async def unload(self, model: str) -> None:
        await super().unload(self._base(model))

    async def pull(self, name: str, on_progress: OnProgress) -> None:
        await self.catalog.pull(self._base(self._names.exact(name) or name), on_progress)

    def logs(self, model: str) -> list[BackendLog]:
        return self.supervisor.logs(self._base(model))

    def status(self) -> FleetStatus:
        status = super().status()
        models = {each.name: each for each in status.models}
        for name, own in self.library.offered.models.items():
            if own.base and (base := models.get(self._base(name))):
                variant = replace(base, name=name, base=base.name, replicas=(), fallback=())
                models[name] = replace(variant, aliases=own.aliases, spill_after=own.spill_after)
            if own.fallback and name in models:
                models[name] = replace(models[name], fallback=self.fallback_of(name))
        return replace(status, models=tuple(models.values()))

    def _base(self, name: str) -> str:
        """The model that has the processes."""
        model = self.library.offered.models.get(name)
        return (model and model.base and self._names.exact(model.base)) or name

    async def _follow_library(self) -> None:
        """Takes up what another process has added or removed, and notes which models are used."""
        while True:
            since = time.monotonic()
            await asyncio.sleep(1)
            for entry in self.catalog.entries.values():
                if entry.resolved_at >= since and entry.model.settings.source:
                    self.library.store.note_use(entry.model.settings.source)
            if self.library.is_stale():
                self.configure(self.library.configured)
