"""The sources `ollama:`, a model in Ollama's store or from its registry, and `sha256:`, an uploaded GGUF."""

import asyncio
import hashlib
from collections.abc import AsyncIterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gateway.core.errors import GatewayError, invalid
from gateway.core.model import OnProgress
from gateway.library.disk import check_space, name_for, publish, write
from gateway.library.failure import unavailable
from gateway.library.job import worker_in
from gateway.library.lock import locked
from gateway.library.models.modelfile import check_usable
from gateway.library.models.ollama_store import Modelfile, OllamaName, OllamaStore, blobs_of
from gateway.library.models.source import Wanted

FOLDER = "ollama"  # in the cache
SNAPSHOT = "snapshot"  # the host in the name of a copy, which no pull changes


@dataclass(frozen=True, slots=True)
class OllamaModel:
    name: OllamaName
    own: OllamaStore
    projector: bool
    # Names Ollama's store once the model was found there. It may be private, and the registry's a namesake.
    mark: Path
    hollow: bool = False  # only headers are fetched

    @classmethod
    def open(cls, source: str, home: Path, projector: bool, scratch: Path | None) -> Self:
        name = OllamaName.parse(source.strip().partition(":")[2])
        mark = home / "borrowed" / name_for(str(name).lower())
        model = cls(name, OllamaStore(home / FOLDER), projector, mark)
        return (
            replace(model, own=OllamaStore(scratch), hollow=True) if scratch and not model.find() else model
        )

    def modelfile(self) -> Modelfile | None:
        store = self._holder()
        return store.read(self.name) if store else None

    def snapshot(self) -> str:
        """Blocks. A source that stays what this one is now."""
        if not (store := self._holder()):
            raise self._loss() or unavailable(f"{self.name} is not downloaded yet; pull it first.")
        manifest = store.manifest(self.name).read_bytes()
        name = self.name._replace(host=SNAPSHOT, tag=hashlib.sha256(manifest).hexdigest()[:16])
        for blob in blobs_of(manifest):
            self.own.borrow(blob, store)
        write(self.own.manifest(name), manifest)
        return f"ollama:{name}"

    def find(self) -> Path | None:
        found = self.modelfile()
        return (found.projector if self.projector else found.weights) if found else None

    def own_projector(self) -> Path | None:
        found = self.modelfile()
        return found.projector if found else None

    def files(self) -> list[Path]:
        own, digests = self.own, [blob.digest for blob in self.own.blobs(self.name)]
        return [own.manifest(self.name), *map(own.blob, digests), *map(own.partial, digests)]

    async def fetch(self, report: OnProgress | None, wanted: Wanted) -> Path:
        if not (wanted.newest or self._holder()) and (loss := self._loss()):
            raise loss
        if wanted.newest or not self._holder():
            work = self.own.folder / ".work" / self.mark.name
            async with worker_in(work.with_suffix(".lock"), work, report) as worker:
                if wanted.newest or not self._holder():
                    await worker.run(
                        "models.registry:pull",
                        name=str(self.name),
                        folder=self.own.folder,
                        server=wanted.engine and wanted.engine.server,
                        hollow=self.hollow,
                        templated=wanted.templated,
                    )
                    self.mark.unlink(missing_ok=True)
        if modelfile := self.modelfile():
            check_usable(modelfile)
        if found := self.find():
            return found
        raise unavailable(f"{self.name} has no {'projector' if self.projector else 'weights'}.")

    def _holder(self) -> OllamaStore | None:
        """The store that has it. If both do, the one that got it last."""
        theirs = OllamaStore.usual()
        holders = [store for store in (theirs, self.own) if store.has(self.name)]
        latest = max(holders, key=lambda store: store.changed_at(self.name), default=None)
        with suppress(OSError):  # the cache may be read-only
            if self.mark.exists():
                return latest if theirs in holders else None
            if latest is theirs:
                write(self.mark, bytes(theirs.folder))
        return latest

    def _loss(self) -> GatewayError | None:
        """Why a model that is not here must not be downloaded, if it must not."""
        if self.name.host == SNAPSHOT:
            return unavailable(
                "It is a copy whose files have left the cache or Ollama's store. Make it again."
            )
        with suppress(OSError):
            return unavailable(
                f"{self.name} was in Ollama's store at {self.mark.read_text(errors='replace')}, and is not "
                "found there now. Put it back, or set OLLAMA_MODELS. The registry's model of this name may "
                f"be another: to take it, send the gateway `ollama pull {self.name}`, or delete {self.mark}."
            )
        return None


@dataclass(frozen=True, slots=True)
class Upload:
    digest: str
    own: OllamaStore

    @classmethod
    def open(cls, source: str, home: Path, projector: bool, scratch: Path | None) -> Self:
        return cls(source, OllamaStore(home / FOLDER))

    def find(self) -> Path | None:
        path = self.own.blob(self.digest)
        return path if path.is_file() and not path.is_symlink() else None  # a link is Ollama's to remove

    def own_projector(self) -> None:
        return None

    def files(self) -> list[Path]:
        return [self.own.blob(self.digest), self.own.partial(self.digest)]

    async def fetch(self, report: OnProgress | None, wanted: Wanted) -> Path:
        if found := self.find():
            return found
        raise unavailable(f"{self.digest} is not in the cache. Upload it with `ollama create`.")

    async def receive(self, chunks: AsyncIterable[bytes], size: int) -> None:
        """Stores the bytes if they match the digest. `size` is 0 if it is unknown."""
        partial, hashed = self.own.partial(self.digest), hashlib.sha256()
        async with locked(self.own.lock(self.digest)):
            check_space("The upload", partial.parent, size)
            try:
                with partial.open("wb") as file:
                    async for chunk in chunks:
                        check_space("The upload", partial.parent, len(chunk))
                        hashed.update(chunk)
                        await asyncio.to_thread(file.write, chunk)
                if f"sha256:{hashed.hexdigest()}" != self.digest:
                    raise invalid("the upload does not match its digest", "digest")
                if not self.find():
                    await asyncio.to_thread(publish, partial, self.own.blob(self.digest))
            finally:
                partial.unlink(missing_ok=True)


def is_copy_of(source: str, name: str) -> bool:
    """Whether it is a snapshot of a model of this name, under whichever tag."""
    copied, model = source.lower().rpartition(":")[0], name.lower().partition(":")[0]
    return copied in (f"ollama:{SNAPSHOT}/{model}", f"ollama:{SNAPSHOT}/library/{model}")


def stored_sources(home: Path) -> list[str]:
    """The models in the cache's own store, and the blobs that none of them lists."""
    own = OllamaStore(home / FOLDER)
    names = own.names()
    listed = {blob.digest for name in names for blob in own.blobs(name)}
    found = {path.stem.replace("-", ":") for path in own.folder.glob("blobs/sha256-*")}
    return [*(f"ollama:{name}" for name in names), *sorted(found - listed)]
