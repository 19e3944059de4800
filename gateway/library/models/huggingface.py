"""The source `hf:`, and the stored form of a repository, which docs/reference/storage.md describes."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gateway.core.model import OnProgress
from gateway.core.types import Json
from gateway.library.disk import name_for, write
from gateway.library.failure import unavailable
from gateway.library.job import worker_in
from gateway.library.models.source import HubSource, Wanted, shards_of


@dataclass(frozen=True, slots=True)
class HubModel:
    """A model or a projector of the Hugging Face hub, and its place in the cache."""

    models: Path
    source: HubSource
    projector: bool
    hollow: bool = False  # only headers are fetched

    @classmethod
    def open(cls, source: str, home: Path, projector: bool, scratch: Path | None) -> Self:
        model = cls(home / "models", HubSource.parse(source), projector, scratch is not None)
        return replace(model, models=scratch) if scratch and not model.find() else model

    @property
    def folder(self) -> Path:
        return self.models / self.source.repository.lower()  # the hub ignores case too

    @property
    def ref(self) -> Path:
        digest = name_for(self.source.selector.lower())
        return self.folder / "refs" / f"{'projector' if self.projector else 'model'}-{digest}.json"

    def find(self) -> Path | None:
        """The first shard, if all of them are here at the sizes that they were stored with."""
        with suppress(OSError, LookupError, TypeError):
            files = self._read_ref()["files"]
            if all((self.folder / file["path"]).stat().st_size == file["bytes"] for file in files):
                return self.folder / str(files[0]["path"])
        return None

    def own_projector(self) -> Path | None:
        name = self._read_ref().get("projector")
        return self.folder / str(name) if name else None

    def checkpoint_bytes(self) -> int | None:
        """Of a hollow model that is converted: the safetensors that a real fetch would download."""
        return self._read_ref().get("checkpoint_bytes")

    def files(self) -> list[Path]:
        return [self.ref, *(self.folder / file["path"] for file in self._read_ref().get("files", ()))]

    async def fetch(self, report: OnProgress | None, wanted: Wanted) -> Path:
        with_projector, engine = wanted.with_projector, wanted.engine

        def here() -> Path | None:
            # A hollow projector must never join a real model.
            partly = with_projector and not self.hollow and self._read_ref().get("projector_skipped")
            return None if partly else self.find()

        if found := here():
            return found
        async with worker_in(self.folder / ".lock", self.folder / ".partial", report) as worker:
            if here() is None:
                await worker.run(
                    "models.download:download",
                    models=self.models,
                    source=self.source,
                    projector=self.projector,
                    hollow=self.hollow,
                    with_projector=with_projector,
                    server=engine and engine.server,
                )
            if found := self.find():
                return found
        raise unavailable(f"{self.source} was removed from {self.models} during its fetch. Try again.")

    def _read_ref(self) -> Json:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.ref.read_bytes()))
        return {}

    def record(self, first: Path, own_projector: Path | None = None, **notes: int) -> None:
        """The last step of a fetch: only a ref makes files count."""
        paths = [first.with_name(name) for name in shards_of(first.name)]
        ref: Json = {"source": str(self.source)} | notes
        if own_projector:
            paths.append(own_projector)
            ref["projector"] = str(own_projector.relative_to(self.folder))
        ref["files"] = [
            {"path": str(path.relative_to(self.folder)), "bytes": path.stat().st_size} for path in paths
        ]
        write(self.ref, json.dumps(ref, indent=2).encode())


def stored_sources(home: Path) -> list[str]:
    sources = []
    for ref in sorted(home.glob("models/*/*/refs/*.json")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            sources.append(str(json.loads(ref.read_bytes())["source"]))
    return sources
