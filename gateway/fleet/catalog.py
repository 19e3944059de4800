"""The models that a node offers: their names, and getting each ready to be scheduled."""

import asyncio
import contextlib
import fnmatch
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from gateway.config import flags
from gateway.config.settings import ModelSettings, Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Card, Kind, OnProgress, Progress
from gateway.core.names import Names
from gateway.fleet import planning
from gateway.fleet.abilities import given_template
from gateway.fleet.base import (
    Allowed,
    Model,
    check_kind,
    forbidden,
    not_found,
    only_of_kind,
    removed,
)
from gateway.fleet.files import fetch_files, own_projector
from gateway.fleet.hardware import Hardware
from gateway.fleet.planning import Planner
from gateway.policy.entities import Plan
from gateway.policy.place import Shares, on_gpus
from gateway.store.header import identify
from gateway.store.store import Store
from gateway.supervisor.command import CONTEXT_STEP, Launch

log = structlog.get_logger()
_HUB_NAME = re.compile(r"(?:hf\.co|huggingface\.co)/([\w.-]+/[\w.-]+(?::[\w.-]+)?)", re.IGNORECASE)
# These change how requests are treated, and not what runs.
_WITHOUT_RESTART = {"aliases", "overflow", "checked", "keep_alive", "preload", "pinned"}
_WITHOUT_RESTART |= {"defaults", "overrides", "fallback"}
_SHRINK = 0.9


@dataclass(eq=False, slots=True)
class Entry:
    model: Model
    card: Card | None = None
    template: str | None = None  # that its `args` give
    own_projector: bool = False
    context: int | None = None  # that a request will get once it is loaded
    plan: Plan | None = None
    launches: tuple[Launch, ...] = ()  # one for each of the plan's layouts
    files: dict[Path, str] = field(default_factory=dict)  # the identities that the plan was made for
    basis: tuple[int, int] = (0, 0)  # and the revisions of the catalog and of the hardware
    processes: int = 0
    serving: int = 0  # those of them that are up
    shrinks: int = 0  # since its last load that succeeded
    resolved_at: float = 0
    void_until: float = 0  # requests that came by then were checked against a file that is gone
    error: GatewayError | None = None
    preparing: asyncio.Task[None] | None = None
    fetching: Progress | None = None  # the latest step of `preparing`
    watchers: list[OnProgress] = field(default_factory=list)

    @property
    def replaced(self) -> bool:
        return any(identify(path) != identity for path, identity in self.files.items())

    def launch_on(self, shares: Shares) -> Launch:
        assert self.plan is not None
        return self.launches[[list(layout) for layout in self.plan.layouts].index(list(shares))]


class Catalog:
    def __init__(
        self, store: Store, settings: Settings, on_planned: Callable[[Entry], None], exact: bool = False
    ) -> None:
        self._store = store
        self._settings = settings
        self._on_planned = on_planned
        self._pulled: dict[str, ModelSettings] = {}
        self._revision = 0  # counts what may change a plan: reloads, and models that arrive
        self.entries: dict[str, Entry] = {}
        self.names = Names()
        self.hardware = Hardware(store)
        self._planner = Planner(store, self.hardware, settings, exact)
        self.on_progress: OnProgress | None = None

    def configure(self, settings: Settings) -> dict[str, Entry]:
        """Applies the difference, and returns the entries that were removed or replaced."""
        before, self._settings, self._planner.settings = self._settings, settings, settings
        self._revision += 1
        usual = settings.usual_engine
        self.hardware.keep_only({usual, *map(settings.engine_of, settings.models.values())})
        old, self.entries = self.entries, {}
        pulled = {name: model for name, model in self._pulled.items() if self._hub_source(name)}
        for name, model in (pulled | settings.models).items():
            entry = old.get(name)
            new_engine = model.source and settings.engine_of(model) != before.engine_of(model)
            if entry and _same_process(entry.model.settings, model) and not new_engine:
                entry.model.settings = model
                self.entries[name] = old.pop(name)
            else:
                self.entries[name] = Entry(Model(name, model, model.kind))
            self.entries[name].template = given_template(model, settings.folder)
            self.entries[name].model.pinned = model.pinned
        for entry in old.values():
            if entry.preparing:
                entry.preparing.cancel()
        self._index()
        return old

    async def resolve(self, name: str | None, kind: Kind | None, allowed: Allowed) -> Model:
        if name:
            found = self.names.exact(name) or self._pulled_before(name) or self.names.find(name)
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
            await self.renew(entry)
        raise removed(name)

    async def renew(self, entry: Entry) -> None:
        if self.entries.get(entry.model.name) is not entry:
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
        found = self.names.exact(name) if _HUB_NAME.match(name) else self.names.find(name)
        if found is None:
            if (source := self._hub_source(name)) is None:
                if _HUB_NAME.fullmatch(name):
                    raise GatewayError(Code.FORBIDDEN, f"`allow_pull` in the config does not cover '{name}'")
                advice = "Ollama's library is not available; use hf.co/OWNER/REPO, or add it to the config"
                raise GatewayError(Code.MODEL_NOT_FOUND, f"{not_found(name, self.entries)}. {advice}")
            await self._store.fetch(source, on_progress)
            found = self._add_pulled(name, source)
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
        room, failed = self.hardware.room(self._settings.memory), entry.launches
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

    def close(self) -> None:
        self.hardware.close()
        for entry in self.entries.values():
            if entry.preparing:
                entry.preparing.cancel()

    @property
    def usable(self) -> Shares:
        return self.hardware.usable(self._settings.memory)

    @property
    def _basis(self) -> tuple[int, int]:
        return self._revision, self.hardware.revision

    def outdated(self, entry: Entry) -> bool:
        """A model keeps its size while it has processes."""
        stale = bool(entry.launches) and not entry.processes and entry.basis != self._basis
        return entry.plan is None or stale or entry.replaced

    async def _prepare(self, entry: Entry) -> None:
        model, settings = entry.model, entry.model.settings

        def report(step: Progress) -> None:
            entry.fetching = step
            for watcher in filter(None, (self.on_progress, *entry.watchers)):
                watcher(step)

        try:
            if settings.source:
                here = self._store.cached(settings.source) and self._has_engine(settings)
                build = await self._planner.build(settings, report)
                await fetch_files(self._store, settings, report, build.engine)
                self._revision += not here
                basis = self._basis
                plan, launches = await self._plan(entry, {})
                if not entry.processes or entry.replaced:
                    self._adopt(entry, plan, launches, basis)
            else:
                entry.plan = planning.plan_remote(model.name, settings)
                self._on_planned(entry)
        except (GatewayError, OSError) as error:
            entry.error = GatewayError(
                Code.MODEL_UNAVAILABLE,
                f"model '{model.name}' {'failed to load' if model.replicas else 'is unavailable'}: {error}",
            )
            log.error("model unavailable", model=model.name, reason=str(error))
        else:
            entry.error = None

    async def _plan(
        self, entry: Entry, cap: Shares, context_only: bool = False
    ) -> tuple[Plan, tuple[Launch, ...]]:
        local = {name: each for name, each in self.entries.items() if each.model.settings.source}
        models = {name: each.model.settings for name, each in (local | {entry.model.name: entry}).items()}
        running = {name: each.plan for name, each in local.items() if each.plan and each.processes}
        return await self._planner.plan(entry.model.name, models, running, cap, context_only)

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
        if (
            plain and not flags.has(settings.args, flags.SHARED_KV + flags.PHYSICAL_BATCH)
        ) or not self._has_engine(settings):
            return given
        if given:
            return (await self._planner.wish(entry.model.name, settings)).launch.n_ctx
        return (await self._plan(entry, {}, context_only=True))[1][0].n_ctx

    def _has_engine(self, model: ModelSettings) -> bool:
        return self._store.engines.find(self._settings.engine_of(model)) is not None

    def _hub_source(self, name: str) -> str | None:
        """The source behind one of Ollama's Hugging Face names, if the config allows pulling it."""
        match = _HUB_NAME.fullmatch(re.sub(r":latest$", "", name))
        repository = match[1].partition(":")[0].lower() if match else ""
        allowed = any(fnmatch.fnmatchcase(repository, each.lower()) for each in self._settings.allow_pull)
        return f"hf:{match[1]}" if match and allowed else None

    def _pulled_before(self, name: str) -> str | None:
        source = self._hub_source(name)
        return self._add_pulled(name, source) if source and self._store.cached(source) else None

    def _add_pulled(self, name: str, source: str) -> str:
        name = self.names.exact(name) or name.removesuffix(":latest")
        if name not in self.entries:
            self._pulled[name] = ModelSettings(source=source)
            self.entries[name] = Entry(Model(name, self._pulled[name]))
            self._index()
            self._revision += 1
        return name

    def _index(self) -> None:
        self.names = Names({name: entry.model.settings.aliases for name, entry in self.entries.items()})


def _same_process(old: ModelSettings, new: ModelSettings) -> bool:
    return all(
        getattr(old, key) == getattr(new, key) for key in ModelSettings.model_fields.keys() - _WITHOUT_RESTART
    )
