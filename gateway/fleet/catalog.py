"""The models that a node offers: their names, and getting each ready to be scheduled."""

import asyncio
import contextlib
import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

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
from gateway.fleet.hardware import Hardware
from gateway.policy.entities import Plan
from gateway.store.store import Store
from gateway.supervisor.command import Launch

log = structlog.get_logger()
_HUB_NAME = re.compile(r"(?:hf\.co|huggingface\.co)/([\w.-]+/[\w.-]+(?::[\w.-]+)?)", re.IGNORECASE)
# These change how requests are treated, and not what runs.
_WITHOUT_RESTART = {"aliases", "overflow", "checked", "keep_alive", "preload"}


@dataclass(eq=False, slots=True)
class Entry:
    model: Model
    card: Card | None = None
    template: str | None = None  # that its `args` give
    own_projector: bool = False
    plan: Plan | None = None
    launch: Launch | None = None
    error: GatewayError | None = None
    preparing: asyncio.Task[None] | None = None
    fetching: Progress | None = None  # the latest step of `preparing`
    watchers: list[OnProgress] = field(default_factory=list)


class Catalog:
    def __init__(self, store: Store, settings: Settings, on_planned: Callable[[Entry], None]) -> None:
        self._store = store
        self._settings = settings
        self._on_planned = on_planned
        self._pulled: dict[str, ModelSettings] = {}
        self._survey: asyncio.Task[Hardware] | None = None
        self.entries: dict[str, Entry] = {}
        self.names = Names()
        self.hardware: Hardware | None = None
        self.on_progress: OnProgress | None = None

    def configure(self, settings: Settings) -> dict[str, Entry]:
        """Applies the difference, and returns the entries that were removed or replaced."""
        new_engine = _engine(settings) != _engine(self._settings)
        self._settings = settings
        if new_engine:
            self._survey = None
        old, self.entries = self.entries, {}
        pulled = {name: model for name, model in self._pulled.items() if self._hub_source(name)}
        for name, model in (pulled | settings.models).items():
            entry = old.get(name)
            if entry and _same_process(entry.model.settings, model) and not (new_engine and model.source):
                entry.model.settings = model
                self.entries[name] = old.pop(name)
            else:
                self.entries[name] = Entry(Model(name, model, model.kind))
            self.entries[name].template = given_template(model, settings.folder)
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
        model = (await self.prepared(found)).model
        check_kind(model.name, model.kind, kind)
        return model

    async def prepared(self, name: str) -> Entry:
        """Waits until a model has its files and its plan. The work belongs to no caller."""
        while entry := self.entries.get(name):
            if entry.plan:
                return entry
            if entry.preparing is None or entry.preparing.done():
                entry.preparing, entry.fetching = asyncio.create_task(self._prepare(entry)), None
            preparing = entry.preparing
            await asyncio.wait([preparing])
            if not preparing.cancelled():
                preparing.result()  # raises a bug of ours, which this loop would otherwise repeat for ever
            if entry.error and self.entries.get(name) is entry:
                raise entry.error.with_details()
        raise removed(name)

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

    async def read_cards(self) -> None:
        """Learns the kind and size of the models that are on disk already. Fetches and loads nothing."""
        for entry in list(self.entries.values()):
            settings = entry.model.settings
            if entry.card is None and settings.source and (file := self._store.cached(settings.source)):
                with contextlib.suppress(GatewayError):
                    entry.card = await planning.card_of(file, settings)
                    entry.model.kind = entry.card.kind
                    entry.own_projector = bool(planning.own_projector(self._store, settings))

    def close(self) -> None:
        for task in (self._survey, *(entry.preparing for entry in self.entries.values())):
            if task:
                task.cancel()

    async def _prepare(self, entry: Entry) -> None:
        model, settings = entry.model, entry.model.settings

        def report(step: Progress) -> None:
            entry.fetching = step
            for watcher in filter(None, (self.on_progress, *entry.watchers)):
                watcher(step)

        try:
            if settings.urls:
                entry.plan = planning.plan_remote(model.name, settings)
            else:
                hardware = await self._surveyed(report)
                files = await planning.fetch_files(self._store, settings, report)
                card = entry.card = await planning.card_of(files[0], settings)
                usable = hardware.usable(self._settings.memory)
                entry.plan, entry.launch = planning.plan_local(
                    model.name, settings, files, card, hardware, usable
                )
                model.kind, model.n_vocab, model.library = card.kind, card.n_vocab, hardware.engine.library
                model.identity = f"{hardware.engine.identity}:{files[0]}:{card.file_bytes}"
        except (GatewayError, OSError) as error:
            entry.error = GatewayError(
                Code.MODEL_UNAVAILABLE, f"model '{model.name}' is unavailable: {error}"
            )
            log.error("model unavailable", model=model.name, reason=str(error))
        else:
            entry.error = None
            self._on_planned(entry)

    async def _surveyed(self, on_progress: OnProgress) -> Hardware:
        failed = self._survey and self._survey.done() and self._survey.exception()
        if self._survey is None or failed:
            self._survey = asyncio.create_task(
                Hardware.survey(self._store, _engine(self._settings), on_progress)
            )
        self.hardware = await asyncio.shield(self._survey)
        return self.hardware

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
        return name

    def _index(self) -> None:
        self.names = Names({name: entry.model.settings.aliases for name, entry in self.entries.items()})


def _engine(settings: Settings) -> Path | int:
    return settings.llama_server or settings.llama_build


def _same_process(old: ModelSettings, new: ModelSettings) -> bool:
    return all(
        getattr(old, key) == getattr(new, key) for key in ModelSettings.model_fields.keys() - _WITHOUT_RESTART
    )
