"""The stored form of one hub repository. docs/models.md describes it; later releases must open it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from gateway.core.types import Json
from gateway.library.disk import publish
from gateway.library.models.source import HubSource, shards_of


@dataclass(frozen=True, slots=True)
class Shelf:
    models: Path
    source: HubSource
    projector: bool

    @property
    def folder(self) -> Path:
        return self.models / self.source.repository.lower()  # the hub ignores case too

    @property
    def ref(self) -> Path:
        digest = hashlib.sha256(self.source.selector.lower().encode()).hexdigest()[:16]
        return self.folder / "refs" / f"{'projector' if self.projector else 'model'}-{digest}.json"

    def find(self) -> Path | None:
        """The first shard, if all of them are here at the sizes that they were stored with."""
        try:
            files = json.loads(self.ref.read_bytes())["files"]
            whole = all((self.folder / file["path"]).stat().st_size == file["bytes"] for file in files)
            return self.folder / str(files[0]["path"]) if whole else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def own_projector(self) -> Path | None:
        """The projector that was downloaded or converted together with this model."""
        try:
            return self.folder / str(json.loads(self.ref.read_bytes())["projector"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def lacks_projector(self) -> bool:
        """Whether the repository has one that was not wanted when the model was fetched."""
        try:
            return bool(json.loads(self.ref.read_bytes())["projector_skipped"])
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def record(
        self, first: Path, scratch: Path, own_projector: Path | None = None, *, skipped: bool = False
    ) -> None:
        """The last step of a fetch: only a ref makes files count."""
        paths = [first.with_name(name) for name in shards_of(first.name)]
        ref: Json = {"source": str(self.source)} | ({"projector_skipped": True} if skipped else {})
        if own_projector:
            paths.append(own_projector)
            ref["projector"] = str(own_projector.relative_to(self.folder))
        ref["files"] = [
            {"path": str(path.relative_to(self.folder)), "bytes": path.stat().st_size} for path in paths
        ]
        draft = scratch / "ref.json"
        draft.write_text(json.dumps(ref, indent=2))
        publish(draft, self.ref)
