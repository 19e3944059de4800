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
    _bases: dict[str, str]  # by variant
    _names: tuple[Names, Names]  # the pool's own, and those with the variants

    def __init__(self, settings: Settings, store: Store, metrics: Metrics, journal: Journal) -> None:
        self.library = Library(store, settings, self._offer)
        super().__init__(self.library.offered.without_variants(), store, metrics, journal)
        self._note(self.library.offered)

    async def start(self, on_progress: OnProgress | None = None) -> None:
        self.settings = self.library.configured  # with which the pool configures itself
        await super().start(on_progress)
        self.tasks.spawn(self._follow_library())

    def configure(self, settings: Settings) -> None:
        self.library.configure(settings)
        self._offer()

    def fetch_later(self, name: str) -> None:
        """Downloads a model in the background. The status shows its progress, or its failure."""
        if entry := self.catalog.entries.get(self.names().exact(name) or ""):
            self.tasks.spawn(self._prepare(entry))

    def names(self) -> Names:
        own = super().names()
        if self._bases and self._names[0] is not own:
            aliases = {name: entry.model.settings.aliases for name, entry in self.catalog.entries.items()}
            aliases |= {name: self._whole.models[name].aliases for name in self._bases}
            self._names = own, Names(aliases)
        return self._names[1] if self._bases else own

    def fallback_of(self, model: str) -> tuple[str, ...]:
        return self._fallbacks.get(model, ())

    async def resolve(self, name: str | None, kind: Kind | None, allowed: Allowed) -> Model:
        found = self.names().find(name) if name and self._bases else None
        if found is None or found not in self._bases:
            return await self.catalog.resolve(name, kind, allowed)
        if not allowed(found):
            raise forbidden(found)
        settings = self._whole.models[found]
        base = await self.catalog.resolve(self._bases[found], kind, lambda _: True)
        return Model(found, settings, base.kind, pinned=base.pinned, base=base)

    def spare_slots(self, model: str) -> int | None:
        return super().spare_slots(self._bases.get(model, model))

    async def unload(self, model: str) -> None:
        await super().unload(self._bases.get(model, model))

    async def pull(self, name: str, on_progress: OnProgress) -> None:
        await super().pull(self._bases.get(self.names().exact(name) or "", name), on_progress)

    def logs(self, model: str) -> list[BackendLog]:
        return super().logs(self._bases.get(model, model))

    def status(self) -> FleetStatus:
        status = super().status()
        if not (self._bases or self._fallbacks):
            return status
        models = {each.name: each for each in status.models}
        for name, base in self._bases.items():
            if base in models:
                own = self._whole.models[name]
                models[name] = replace(
                    models[base],
                    name=name,
                    aliases=own.aliases,
                    base=base,
                    replicas=(),
                    spill_after=own.spill_after,
                )
        for name in self._fallbacks.keys() & models.keys():
            models[name] = replace(models[name], fallback=self._fallbacks[name])
        return replace(status, models=tuple(models.values()))

    def _offer(self) -> None:
        super().configure(self.library.offered.without_variants())
        self._note(self.library.offered)
        self.library.claim()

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

    def _note(self, settings: Settings) -> None:
        exact, models = settings.names.exact, settings.models.items()
        self._whole, self._names = settings, (Names(), Names())
        self._bases = {name: exact(model.base) or "" for name, model in models if model.base}
        self._fallbacks = {
            name: tuple(exact(each) or each for each in model.fallback)
            for name, model in models
            if model.fallback
        }
