"""A node's library: adding models beside the config's, listing what is on disk, and removing both."""

import asyncio
import re
from collections.abc import Iterable

import structlog

from gateway.config import flags
from gateway.config.fields import scheme_of
from gateway.config.load import STARTER
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import OnProgress, name_key
from gateway.core.types import Json
from gateway.fleet.base import Fleet, not_found
from gateway.library.claims import Uses
from gateway.library.job import ask
from gateway.library.models.files import fetch_files
from gateway.library.models.header import identify
from gateway.library.store import Store
from gateway.library.usage import Usage
from gateway.node.added import AddedModels, Records, with_record

MAX_ADDED = 1000
_SOURCES = ("source", "mmproj")
_NAME = re.compile(r"\w[\w.:/+@-]{0,199}", re.ASCII)


class Library:
    """Works with or without a running `fleet`, whose `configure` calls this one's, and then `claim`."""

    def __init__(self, store: Store, settings: Settings, fleet: Fleet | None = None) -> None:
        self.store, self._fleet = store, fleet
        self._added = AddedModels(settings.state)
        self._editing = asyncio.Lock()
        self.records: Records = {}
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Makes `offered`: the settings with each added model that goes with them."""
        self.configured = self.offered = settings
        self._seen, self._faults = self._stamp(), dict[str, str]()
        self._owner = None  # of the records' claims, which stand while the records cannot be read
        try:
            self.records = self._added.read()
            self._owner = self._added.identity() if self._added.file else f"{settings.file} with `state: off`"
        except GatewayError as error:
            structlog.get_logger().error("added models stay as they were", reason=error.message)
        for name, record in self.records.items():
            try:
                self.offered = with_record(self.offered, name, record)
            except GatewayError as error:
                self._faults[name] = error.message

    def claim(self) -> None:
        """Notes in the cache what the models use that no download would bring back."""
        for owner, uses in self._uses().items():
            needs = {name: [*filter(self.store.is_irreplaceable, used)] for name, used in uses.items()}
            if owner:
                self.store.claims.put(owner, {name: used for name, used in needs.items() if used})

    def is_stale(self) -> bool:
        """Whether another process has added or removed a model."""
        return self._stamp() != self._seen

    def record_of(self, name: str) -> Json | None:
        """Of the added model that is served under this name."""
        found = _spelling(name, self.records)
        return self.records[found] if found and found not in self._faults else None

    def check(self, name: str, record: Json, replace: bool = False) -> Settings:
        """The config's settings with this model. `replace` lets it take the name of an added one."""
        if not _NAME.fullmatch(name) or scheme_of(name):
            raise invalid("a name is up to 200 letters, digits and `_.:/+@-`, and is not a source", "name")
        added, taken = self.record_of(name), self.offered.names.find(name)
        if added and not replace:
            raise invalid(f"there is a model '{name}' already; remove it, or give another `name`", "name")
        # Hugging Face's names are pulled past a pattern such as `*`, which nobody meant for them.
        if taken and not added and not (replace and name.lower().startswith(("hf.co/", "huggingface.co/"))):
            raise invalid(
                f"'{name}' is a name of the configured model '{taken}'; give another `name`", "name"
            )
        return with_record(self.configured, name, record)

    async def add(self, name: str, record: Json, replace: bool = False, pin: bool = False) -> None:
        """Returns once the model is stored and on offer. The files of one that it replaces are freed.

        With `pin`, it stays what its sources are now, whatever is pulled later.
        """

        def write() -> Json:
            pins = {key: self.store.snapshot(record[key]) for key in _SOURCES if pin and record.get(key)}
            with self._added.editing() as records:
                old = _spelling(name, records)
                if old and not replace:
                    raise invalid(f"there is a model '{old}' already", "name")
                if not old and len(records) >= MAX_ADDED:
                    raise invalid(f"{MAX_ADDED} models were added already; remove one")
                replaced, records[old or name] = records.get(old or name, {}), record | pins
                return replaced

        async with self._editing:
            self.check(name, record, replace)
            replaced = await asyncio.to_thread(write)
            await self._changed(bool(replaced))
            await self._free(_sources(replaced))

    async def download(self, source: str, on_progress: OnProgress, newest: bool = True) -> None:
        """`newest` brings a model of Ollama's registry up to date, and frees what it no longer needs."""
        before, was_here = {*self.store.files(source)}, self.store.cached(source)
        engine = await self.store.engine(self.configured.usual_engine, on_progress)
        model = self.configured.with_defaults(source, ModelSettings(source=source))
        await fetch_files(self.store, model, on_progress, engine, newest)
        await self._changed(bool(was_here))
        loose = (each for each in self.store.sources() if scheme_of(each) == "sha256")
        await self._free([each for each in loose if before & {*self.store.files(each)}])

    async def vet(self, digest: str, template: str = "") -> str:
        """Whether an upload is a `source` or an `mmproj`. One that cannot be served is refused and freed."""
        if not (file := self.store.cached(digest)):
            raise invalid(f"nothing was uploaded as {digest[:80]}; send it to /api/blobs first", "files")
        server = (await self.store.engine(self.configured.usual_engine)).server
        try:
            return await ask("models.vetting:vet_upload", file=file, server=server, template=template[:16384])
        except GatewayError as error:
            await self._free([digest])
            raise invalid(error.message.replace(str(file), "The upload"), "files") from None

    async def remove(self, name: str) -> int:
        """Removes an added model, or a source that no model uses. Returns the bytes that it frees."""

        def write(found: str) -> Json:
            with self._added.editing() as records:
                return records.pop(found, {})

        async with self._editing:
            if found := _spelling(name, self.records):
                sources = _sources(await asyncio.to_thread(write, found))
                await self._changed()
                return await self._free(sources)
            if found := self.configured.names.exact(name):
                message = f"'{found}' is served by the config or the command line; take it out there first"
                if self._is_starter(found):
                    message = (
                        f"'{found}' is the starter, which is served until `serve` has a model or a config"
                    )
                raise GatewayError(Code.FORBIDDEN, message, param="model")
            if not (found := _spelling(name, self.store.sources())):
                raise not_found(name, [*self.offered.models, *self.store.sources()])
            if users := (await asyncio.to_thread(self._usage)).users(found):
                raise GatewayError(
                    Code.FORBIDDEN, f"these files are used by model {min(users)}", param="model"
                )
            return await self._free([found])

    def listing(self) -> list[Json]:
        """Blocks. The config's models, the added ones, and then the sources in the cache that none uses."""
        usage = self._usage()

        def row(name: str, source: str | None, sources: list[str], origin: str) -> Json:
            added = origin == "added"
            spare = usage.spare(sources, _label(name, self._owner) if added else None)
            return {
                "name": name,
                "source": source,
                "origin": origin,
                "bytes": self.store.size(*sources),
                "last_used": self.store.last_use(source) if source else None,
                "removable": added or (origin == "cache" and not usage.users(name)),
                "frees": sum(spare.values()),
                "error": self._faults.get(name) if added else None,
            }

        rows = []
        for name, model in self.configured.models.items():
            origin = "starter" if self._is_starter(name) else "config"
            rows.append(row(name, model.source, _sources(dict(model)), origin))
        rows += [row(name, it.get("source"), _sources(it), "added") for name, it in self.records.items()]
        used = {name_key(it) for uses in self._uses().values() for named in uses.values() for it in named}
        return rows + [row(it, it, [it], "cache") for it in self.store.sources() if name_key(it) not in used]

    async def _changed(self, replacing: bool = False) -> None:
        """A loaded model that is replaced answers, and needs its files, until its successor has loaded."""
        if self._fleet is None:
            self.configure(self.configured)
            self.claim()
            return
        self._fleet.configure(self.configured)
        if replacing:
            await self._fleet.settled()

    def _is_starter(self, name: str) -> bool:
        return self.configured.models[name].source == STARTER and not self.configured.text

    def _stamp(self) -> str:
        return identify(self._added.file) if self._added.file else ""

    def _uses(self) -> dict[str | None, Uses]:
        """What the config's models name and what the added ones do, each under the owner of its claims."""
        config, named = self.configured, Uses()
        for name, model in config.models.items():
            named[name] = _sources(dict(model)) + [
                str(config.folder / it) for _, it in flags.files(model.args)
            ]
        added = {name: _sources(record) for name, record in self.records.items()}
        return {str(config.file or ""): named, self._owner: added}

    def _usage(self) -> Usage:
        own = self._uses()
        uses = {_label(name, owner): used for owner in own for name, used in own[owner].items()}
        return Usage(self.store, uses | self.store.claims.of_others([*filter(None, own)]))

    async def _free(self, sources: list[str]) -> int:
        return await asyncio.to_thread(lambda: self._usage().free(sources)) if sources else 0


def _sources(entry: Json) -> list[str]:
    return [source for key in _SOURCES if isinstance(source := entry.get(key), str)]


def _label(name: str, owner: str | None) -> str:
    return f"'{name}'" if owner is None else f"'{name}' of {owner or 'the command line'}"


def _spelling(name: str, names: Iterable[str]) -> str | None:
    return next((each for each in names if name_key(each) == name_key(name)), None)
