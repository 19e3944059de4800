"""The sources `ollama:`, a model in Ollama's store or from its registry, and `sha256:`, an uploaded GGUF."""

import asyncio
import hashlib
from collections.abc import AsyncIterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gateway.core.errors import invalid
from gateway.core.model import OnProgress
from gateway.library.disk import check_space, publish
from gateway.library.failure import unavailable
from gateway.library.job import worker_in
from gateway.library.lock import locked
from gateway.library.models.modelfile import check_usable
from gateway.library.models.ollama_store import Modelfile, OllamaName, OllamaStore
from gateway.library.models.source import Wanted

FOLDER = "ollama"  # in the cache


@dataclass(frozen=True, slots=True)
class OllamaModel:
    name: OllamaName
    own: OllamaStore
    projector: bool
    hollow: bool = False  # only headers are fetched

    @classmethod
    def open(cls, source: str, home: Path, projector: bool, scratch: Path | None) -> Self:
        model = cls(OllamaName.parse(source.strip().partition(":")[2]), OllamaStore(home / FOLDER), projector)
        return (
            replace(model, own=OllamaStore(scratch), hollow=True) if scratch and not model.find() else model
        )

    def modelfile(self) -> Modelfile | None:
        return OllamaStore.usual().read(self.name) or self.own.read(self.name)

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
        def is_here() -> bool:
            return bool(OllamaStore.usual().read(self.name) if wanted.newest else self.modelfile())

        if not is_here():
            work = (
                self.own.folder / ".work" / hashlib.sha256(str(self.name).lower().encode()).hexdigest()[:16]
            )
            async with worker_in(work.with_suffix(".lock"), work, report) as worker:
                if not is_here():
                    await worker.run(
                        "models.registry:pull",
                        name=str(self.name),
                        folder=self.own.folder,
                        server=wanted.engine and wanted.engine.server,
                        hollow=self.hollow,
                        templated=wanted.templated,
                    )
        if modelfile := self.modelfile():
            check_usable(modelfile)
        if found := self.find():
            return found
        raise unavailable(f"{self.name} has no {'projector' if self.projector else 'weights'}.")


@dataclass(frozen=True, slots=True)
class Upload:
    digest: str
    own: OllamaStore

    @classmethod
    def open(cls, source: str, home: Path, projector: bool, scratch: Path | None) -> Self:
        return cls(source, OllamaStore(home / FOLDER))

    def find(self) -> Path | None:
        path = self.own.blob(self.digest)
        return path if path.is_file() else None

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


def stored_sources(home: Path) -> list[str]:
    """The models in the cache's own store, and the blobs that none of them lists."""
    own = OllamaStore(home / FOLDER)
    names = own.names()
    listed = {blob.digest for name in names for blob in own.blobs(name)}
    found = {path.stem.replace("-", ":") for path in own.folder.glob("blobs/sha256-*")}
    return [*(f"ollama:{name}" for name in names), *sorted(found - listed)]
