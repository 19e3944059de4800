"""The models that a node offers: their names, and getting each ready to be scheduled."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

import structlog

from gateway.config import flags
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Card, Engine, EngineChoice, Kind, OnProgress, Progress
from gateway.core.names import Names
from gateway.fleet.base import Allowed, Model, check_kind, forbidden, not_found, only_of_kind, removed
from gateway.library.models.files import fetch_files, gives_template, own_projector
from gateway.library.models.header import identify
from gateway.library.models.modelfile import check_usable, with_modelfile
from gateway.library.store import Store
from gateway.node.changes import Change, check_flags, named_files
from gateway.node.entry import WITHOUT_RESTART, Entry
from gateway.node.features import given_template
from gateway.placement import planning
from gateway.placement.command import CONTEXT_STEP, Launch
from gateway.placement.hardware import Hardware
from gateway.placement.place import Shares, on_gpus
from gateway.placement.plan import Plan
from gateway.placement.planning import Planned, Planner, Recipe

log = structlog.get_logger()
_SHRINK = 0.9


class Catalog:
    """A node's models by name. `on_planned` hears of one with a new plan, or back after a refused change."""

    def __init__(
        self, store: Store, settings: Settings, on_planned: Callable[[Entry], None], exact: bool = False
    ) -> None:
        self._store = store
        self.settings = settings
        self._on_planned = on_planned
        self._revision = 0  # counts what may change a plan: reloads, and models that arrive
        self._installed: dict[EngineChoice, Engine | None] = {}
        self.entries: dict[str, Entry] = {}  # those that requests go to
        self.changes: dict[str, Change] = {}
        self.names = Names()
        self.hardware = Hardware(store)
        self._planner = Planner(store, self.hardware, settings, exact)
        self.on_progress: OnProgress | None = None
        self.on_refused: Callable[[str, str], None] = lambda name, reason: None

    def configure(self, settings: Settings) -> set[str]:
        """Applies the difference, and returns the names that are gone."""
        self.settings = self._planner.settings = settings
        self._revision += 1
        self._installed = {}
        before, changes = self.entries, self.changes
        known = {*before.values(), *(each.new for each in changes.values())}
        self.entries, self.changes = {}, {}
        for name, given in settings.models.items():
            model = with_modelfile(given, self._store.modelfile(given.source))
            entry = self.entries[name] = self._follow(name, model, before.get(name), changes.get(name))
            entry.model.pinned = model.pinned
            if name in before:
                _hand_over(before[name], entry)
        for entry in known - {*self.entries.values(), *(each.new for each in self.changes.values())}:
            entry.drop()
        self.names = settings.names
        return before.keys() - self.entries.keys()

    def is_stale(self) -> bool:
        """Whether `configure` would do anything with the same settings. Call it at intervals."""
        due = [each for each in self.changes.values() if each.is_due(self.settings.folder)]
        for change in due:
            change.retry_at = 0
        find = self._store.engines.find
        return bool(due) or any(find(choice) != engine for choice, engine in self._installed.items())

    def change_to(self, entry: Entry) -> Change | None:
        """The change that this entry is on trial for."""
        change = self.changes.get(entry.model.name)
        return change if change and change.new is entry and change.on_trial else None

    def switch_to(self, entry: Entry) -> None:
        _hand_over(self.entries[entry.model.name], entry)
        self.entries[entry.model.name] = entry

    def accept(self, change: Change) -> None:
        self.switch_to(change.new)
        del self.changes[change.new.model.name]

    def refuse(self, change: Change, reason: str, loaded: bool = False) -> None:
        """Returns to the old entry. Where that can no longer be loaded, the new one stays, and fails."""
        name = change.old.model.name
        if not (change.old.serving or change.can_return):
            self.accept(change)
            return
        if reason != change.refusal:
            self.on_refused(name, reason)
        change.refuse(reason, loaded)
        if self.entries[name] is not change.old:
            self.switch_to(change.old)
            self._on_planned(change.old)

    async def resolve(self, name: str | None, kind: Kind | None, allowed: Allowed) -> Model:
        if name:
            found = self.names.find(name)
            if found is None:
                raise not_found(name, filter(allowed, self.entries))
            if not allowed(found):
                raise forbidden(found)
        else:
            offered = {each: entry for each, entry in self.entries.items() if allowed(each)}
            for entry in offered.values() if len(offered) > 1 else ():
                if entry.model.kind is None and entry.model.settings.source and entry.error is None:
                    with contextlib.suppress(GatewayError):
                        await self.prepared(entry.model.name)
            found = only_of_kind({each: entry.model.kind for each, entry in offered.items()}, kind)
        entry = await self.prepared(found)
        entry.resolved_at = time.monotonic()
        check_kind(found, entry.model.kind, kind)
        return entry.model

    async def prepared(self, name: str) -> Entry:
        """Waits until a model has its files and a plan that holds for them. The work belongs to no caller."""
        while entry := self.entries.get(name):
            if entry.serving or not self.outdated(entry):
                return entry
            if (change := self.changes.get(name)) and not change.on_trial and entry.lost_engine:
                self.accept(change)  # which was refused, but there is nothing left to return to
                if change.new.plan:
                    self._on_planned(change.new)
            else:
                await self.renew(entry)
        raise removed(name)

    async def renew(self, entry: Entry) -> None:
        if not self._is_wanted(entry):
            return
        if entry.preparing is None or entry.preparing.done():
            entry.preparing, entry.fetching = asyncio.create_task(self._prepare(entry)), None
        preparing = entry.preparing
        await asyncio.wait([preparing])
        if not preparing.cancelled():
            preparing.result()  # raises a bug of ours, which would otherwise be repeated for ever
        if entry.error and self.entries.get(entry.model.name) is entry:
            raise entry.error.with_details()

    async def pull(self, name: str, on_progress: OnProgress) -> None:
        if (found := self.names.find(name)) is None:
            raise not_found(name, self.entries)
        watchers = self.entries[found].watchers
        watchers.append(on_progress)
        try:
            await self.prepared(found)
        finally:
            watchers.remove(on_progress)

    async def review(self) -> None:
        """Brings what is known of the models on disk up to date. Fetches and loads nothing."""
        for entry in list(self.entries.values()):
            settings = entry.model.settings
            if not entry.plan and settings.source and (file := self._store.cached(settings.source)):
                with contextlib.suppress(GatewayError):
                    card = entry.card = (await self._planner.header(file, settings.kind)).card
                    entry.model.kind = card.kind
                    entry.own_projector = bool(own_projector(self._store, settings))
        for name, entry in list(self.entries.items()):
            with contextlib.suppress(GatewayError, OSError):
                if self.entries.get(name) is not entry or not entry.card:
                    continue
                if entry.plan:
                    if all(path.exists() for path in entry.files):
                        await self.prepared(name)
                elif entry.basis != (basis := self._basis) and not entry.preparing:
                    context = await self._forecast(entry, entry.card)
                    if not entry.plan:
                        entry.context, entry.basis = context, basis

    async def shrink(self, entry: Entry, shares: Shares) -> bool:
        """Plans again after a load that ran out of memory. False if nothing smaller is ours to choose."""
        room, failed = self.hardware.room(self.settings.memory), entry.launches
        smaller = {name: int(size * _SHRINK) for name, size in on_gpus(shares).items()}
        # Where another program has taken the memory, the room itself has shrunk.
        for cap in ({}, smaller) if entry.basis != self._basis else (smaller,):
            basis, limits = self._basis, room | cap
            with contextlib.suppress(GatewayError, OSError):
                plan, launches = await self._plan(entry, cap)
                fitting = all(size <= limits[name] for name, size in on_gpus(plan.layouts[0]).items())
                if fitting and launches != failed and self.entries.get(plan.name) is entry:
                    self._adopt(entry, plan, launches, basis)
                    return True
        return False

    async def leave_out_mtp(self, entry: Entry) -> bool:
        """Plans again after a failed load with an MTP head, which not every engine has for every model."""
        entry.mtp_failed, basis = True, self._basis
        with contextlib.suppress(GatewayError, OSError):
            plan, launches = await self._plan(entry, {})
            if self._is_wanted(entry):
                self._adopt(entry, plan, launches, basis)
                return True
        return False

    def recipes(self) -> dict[str, Recipe]:
        """Of the models that run here, and whose engine is installed."""
        local = {name: each for name, each in self.entries.items() if each.model.settings.source}
        return {name: recipe for name, each in local.items() if (recipe := self._recipe(each))}

    def running(self) -> dict[str, Plan]:
        return {name: each.plan for name, each in self.entries.items() if each.plan and each.processes}

    def close(self) -> None:
        self.hardware.close()
        for entry in (*self.entries.values(), *(each.new for each in self.changes.values())):
            entry.drop()

    @property
    def usable(self) -> Shares:
        return self.hardware.usable(self.settings.memory)

    @property
    def _basis(self) -> tuple[int, int]:
        return self._revision, self.hardware.revision

    def outdated(self, entry: Entry) -> bool:
        """A model keeps its size while it has processes."""
        stale = bool(entry.launches) and not entry.processes and entry.basis != self._basis
        return entry.plan is None or stale or entry.replaced or entry.lost_engine

    async def _prepare(self, entry: Entry) -> None:
        model, settings = entry.model, entry.model.settings

        def report(step: Progress) -> None:
            entry.fetching = step
            for watcher in filter(None, (self.on_progress, *entry.watchers)):
                watcher(step)

        try:
            if settings.source:
                here = self._is_here(entry)
                if not (entry.engine and entry.engine.server.exists()):
                    entry.engine = await self._store.engine(entry.choice, report)
                    self._installed[entry.choice] = entry.engine
                await fetch_files(self._store, settings, report, entry.engine)
                await self._read_modelfile(entry)
                self._revision += not here
                basis = self._basis
                plan, launches = await self._plan(entry, {})
                if self.change_to(entry):
                    await check_flags(launches[0], self.settings.folder)
                if not entry.processes or entry.replaced:
                    self._adopt(entry, plan, launches, basis)
            else:
                entry.plan = planning.plan_remote(model.name, settings)
                self._on_planned(entry)
        except (GatewayError, OSError) as error:
            what = "failed to load" if model.replicas else "is unavailable"
            entry.error = GatewayError(Code.MODEL_UNAVAILABLE, f"model '{model.name}' {what}: {error}")
            if change := self.change_to(entry):
                self.refuse(change, str(error))
            else:
                log.error("model unavailable", model=model.name, reason=str(error))
        else:
            entry.error = None

    async def _read_modelfile(self, entry: Entry) -> None:
        """Takes up the settings that came with a model of Ollama's, and refuses one that cannot be served."""
        name, settings = entry.model.name, entry.model.settings
        if (modelfile := self._store.modelfile(settings.source)) and modelfile.weights:
            if name not in self.changes and not entry.processes:
                self._update(entry, with_modelfile(self.settings.models[name], modelfile))
            header = await self._planner.header(modelfile.weights, settings.kind)
            check_usable(modelfile, header.card, gives_template(settings))

    async def _plan(self, entry: Entry, cap: Shares, context_only: bool = False) -> Planned:
        recipe = self._recipe(entry)
        models = self.recipes() | ({entry.model.name: recipe} if recipe else {})
        return await self._planner.plan(entry.model.name, models, self.running(), cap, context_only)

    def _adopt(self, entry: Entry, plan: Plan, launches: tuple[Launch, ...], basis: tuple[int, int]) -> None:
        model, first, entry.basis = entry.model, launches[0], basis
        plan = planning.with_lifetime(plan, model.settings)  # which a reload may have changed meanwhile
        files = {each.path: each.identity for each in (first.model, first.draft) if each}
        files |= {first.projector: identify(first.projector)} if first.projector else {}
        if (plan, launches, files) == (entry.plan, entry.launches, entry.files):
            return
        if entry.files and files != entry.files:
            entry.void_until = entry.resolved_at
            model.replicas.clear()
        for address, known in model.replicas.items():
            model.replicas[address] = replace(known, n_ctx=first.n_ctx)
        entry.plan, entry.launches, entry.files, entry.context = plan, launches, files, first.n_ctx
        card = entry.card = first.model.card
        model.kind, model.n_vocab, model.library = card.kind, card.n_vocab, first.build.engine.library
        model.identity = f"{first.build.engine.identity}:{first.model.identity}"
        self._on_planned(entry)

    async def _forecast(self, entry: Entry, card: Card) -> int | None:
        """The context that a load would give."""
        settings = entry.model.settings
        given = settings.context
        plain = given and given <= card.trained_context and not given % CONTEXT_STEP
        recipe = self._recipe(entry)
        if not recipe or (plain and not flags.has(settings.args, flags.SHARED_KV + flags.PHYSICAL_BATCH)):
            return given
        if given:
            return (await self._planner.wish(entry.model.name, recipe)).launch.n_ctx
        return (await self._plan(entry, {}, context_only=True))[1][0].n_ctx

    def _follow(self, name: str, model: ModelSettings, current: Entry | None, change: Change | None) -> Entry:
        """The entry that requests go to under these settings. Notes the change that they make, if any."""
        old, choice = change.old if change else current, self.settings.engine_of(model)
        installed = self._engine(choice) if model.source else None
        if old and old.runs(model, choice, installed) and not self._has_moved(old):
            return self._update(old, model)
        if not (old and old.proven and old.launches and model.source):
            return self._entry(name, model)
        kept = {key: getattr(model, key) for key in WITHOUT_RESTART}
        old.model.settings = old.model.settings.model_copy(update=kept)
        change = change if change and change.new.runs(model, choice, installed) else None
        if current and change and change.retry_at != 0:
            self.changes[name] = change
            self._update(change.new, model)
            return current
        new, files = self._entry(name, model), named_files(model, self.settings.folder)
        self.changes[name] = Change(old, new, files, change.refusal if change else None)
        # A model that is not loaded has nothing to interrupt, and is tried when it is next asked for.
        return old if old.processes or not self._is_here(new) else new

    def _entry(self, name: str, model: ModelSettings) -> Entry:
        return self._update(Entry(Model(name, model, model.kind)), model)

    def _update(self, entry: Entry, model: ModelSettings) -> Entry:
        entry.model.settings, entry.model.pinned = model, model.pinned
        entry.choice = self.settings.engine_of(model)
        entry.template = given_template(model, self.settings.folder)
        return entry

    def _has_moved(self, entry: Entry) -> bool:
        """Whether its name in Ollama's library has come to stand for other weights."""
        found = self._store.modelfile(entry.model.settings.source)
        return bool(found and entry.launches and found.weights != entry.launches[0].model.path)

    def _is_wanted(self, entry: Entry) -> bool:
        return self.entries.get(entry.model.name) is entry or self.change_to(entry) is not None

    def _is_here(self, entry: Entry) -> bool:
        return bool(self._store.cached(entry.model.settings.source or "") and self._recipe(entry))

    def _engine(self, choice: EngineChoice) -> Engine | None:
        if choice not in self._installed:
            self._installed[choice] = self._store.engines.find(choice)
        return self._installed[choice]

    def _recipe(self, entry: Entry) -> Recipe | None:
        """None until its engine is installed."""
        engine = entry.engine or self._engine(entry.choice)
        return Recipe(entry.model.settings, engine, not entry.mtp_failed) if engine else None


def _hand_over(leaving: Entry, coming: Entry) -> None:
    """A request that waits for the first load of one entry learns what it needs from that of the other."""
    if not leaving.model.replicas and not leaving.proven:
        leaving.model.replicas = coming.model.replicas
