"""The cache of engines and models: what the rest of the gateway asks for a file."""

import os
import sys
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from gateway.config.fields import scheme_of
from gateway.core.errors import GatewayError
from gateway.core.model import Engine, EngineChoice, OnProgress
from gateway.library.answers import ProbeCache
from gateway.library.claims import Claims
from gateway.library.disk import name_for
from gateway.library.engines.engines import Engines
from gateway.library.failure import unavailable, writing_to
from gateway.library.models import huggingface, ollama, rerankers
from gateway.library.models.ollama_store import Modelfile
from gateway.library.models.source import Wanted, shards_of

LAYOUT = "v1"  # see docs/reference/storage.md. A layout that older releases would misread takes a new name


class Source(Protocol):
    """A model or a projector that is named `SCHEME:...`. Its methods raise only GatewayError or OSError."""

    def find(self) -> Path | None:
        """Its GGUF, if that is on this machine and whole."""

    def own_projector(self) -> Path | None:
        """The projector that came with it."""

    def files(self) -> list[Path]:
        """What it has or may have in the cache, beginning with the file that makes the others count."""

    async def fetch(self, report: OnProgress | None, wanted: Wanted) -> Path: ...


# By scheme. Each takes the source, the cache's folder, whether a projector is meant, and `Store._scratch`.
SOURCES: dict[str, Callable[[str, Path, bool, Path | None], Source]] = {
    "hf": huggingface.HubModel.open,
    "ollama": ollama.OllamaModel.open,
    "sha256": ollama.Upload.open,
}


def default_root() -> Path:
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if chosen.is_absolute():  # the XDG specification has any other value ignored
        return chosen / "llama-gateway"
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "llama-gateway"


class Store:
    """The cache of engines and models. Processes may share it, and what it holds needs no write access."""

    def __init__(self, root: Path | None = None, *, scratch: Path | None = None) -> None:
        """For planning, with `scratch`: a model that is not cached has only its header fetched, into that."""
        self._scratch = scratch
        self.root = (root or default_root()).absolute()
        self._home = self.root / LAYOUT
        self.answers = ProbeCache(self._home / "answers")
        self.claims = Claims(self._home / "claims")
        self.engines = Engines(self._home / "engines")

    async def engine(self, choice: EngineChoice = None, on_progress: OnProgress | None = None) -> Engine:
        return await self.engines.get(choice, on_progress)

    async def fetch(
        self,
        source: str,
        on_progress: OnProgress | None = None,
        *,
        projector: bool = False,
        wanted: Wanted = Wanted(),  # noqa: B008
    ) -> Path:
        """The GGUF (its first shard) of a source. `projector` picks a projector in place of a model."""
        if remote := self._source(source, projector):
            with writing_to(self.root):
                return await remote.fetch(on_progress, wanted)
        if found := self.cached(source):
            return found
        raise unavailable(f"{source} is not a file. Name a GGUF file, or a repository as hf:owner/repo.")

    def cached(self, source: str, *, projector: bool = False) -> Path | None:
        """What `fetch` would return at once, if anything. Never raises: `fetch` says what is wrong."""
        try:
            if remote := self._source(source, projector):
                return remote.find()
            return Path(source).absolute() if Path(source).is_file() else None
        except (GatewayError, OSError):
            return None

    def own_projector(self, source: str) -> Path | None:
        """The projector that came with a fetched model."""
        remote = self._source(source, False)
        return remote.own_projector() if remote else None

    def modelfile(self, source: str | None) -> Modelfile | None:
        """Of a model of Ollama's that is here."""
        with suppress(GatewayError):
            if isinstance(model := self._source(source or "", False), ollama.OllamaModel):
                return model.modelfile()
        return None

    def snapshot(self, source: str) -> str:
        """Blocks. A source that stays what this one is now. Only Ollama's names come to mean other files."""
        model = self._source(source, False)
        with writing_to(self.root):
            return model.snapshot() if isinstance(model, ollama.OllamaModel) else source

    def is_irreplaceable(self, source: str) -> bool:
        """Whether no download would bring it back: an upload, a copy, or a file of the cache by its path."""
        return source.startswith(("sha256:", f"ollama:{ollama.SNAPSHOT}/")) or self.owns(Path(source))

    async def receive(self, digest: str, chunks: AsyncIterable[bytes], size: int) -> None:
        with writing_to(self.root):
            await ollama.Upload.open(digest, self._home, False, None).receive(chunks, size)

    def sources(self) -> list[str]:
        """Of all that the cache holds."""
        return [*dict.fromkeys(huggingface.stored_sources(self._home)), *ollama.stored_sources(self._home)]

    def files(self, *sources: str) -> list[Path]:
        """What the sources have in the cache, or for a path its shards."""
        found: list[Path] = []
        for source in sources:
            with suppress(GatewayError, OSError, LookupError, TypeError, ValueError):
                for remote in (self._source(source, projector) for projector in (False, True)):
                    found += (
                        remote.files()
                        if remote
                        else map(Path(source).with_name, shards_of(Path(source).name))
                    )
            if first := self.cached(source):
                found += rerankers.folder_of(first, self._home / "rerankers").glob("*.gguf")
        return [path for path in dict.fromkeys(found) if os.path.lexists(path)]

    def size(self, *sources: str) -> int:
        """Of their files, wherever those lie."""
        here = {each: path for each in sources if (path := self.cached(each))}
        paths = {*self.files(*sources), *here.values(), *filter(None, map(self.own_projector, here))}
        with suppress(OSError):  # a download has just renamed one
            return sum(map(os.path.getsize, filter(os.path.exists, {*map(os.path.realpath, paths)})))
        return 0

    def cost(self, *sources: str) -> tuple[int, int]:
        """After a fetch of their headers: the bytes that all of them take to download, and of disk."""
        download, disk, counted = 0, 0, set[Path]()
        for source in dict.fromkeys(sources):
            files = {it for it in self.files(source) if not (self.owns(it) or it.is_symlink())} - counted
            counted |= files
            size, model = sum(it.stat().st_size for it in files), self._source(source, False)
            checkpoint = model.checkpoint_bytes() if isinstance(model, huggingface.HubModel) else None
            download += size if checkpoint is None else checkpoint
            disk += size + (checkpoint or 0)
        return download, disk

    def owns(self, path: Path) -> bool:
        return Path(os.path.normpath(path)).is_relative_to(self._home)

    def note_use(self, source: str) -> None:
        with suppress(OSError):  # the cache may be read-only
            self._use_marker(source).parent.mkdir(parents=True, exist_ok=True)
            self._use_marker(source).touch()

    def last_use(self, source: str) -> float | None:
        with suppress(OSError):
            return self._use_marker(source).stat().st_mtime
        return None

    def _use_marker(self, source: str) -> Path:
        return self._home / "used" / name_for(self.cached(source) or source)

    def _source(self, source: str, projector: bool) -> Source | None:
        """None for a path."""
        opened = SOURCES.get(scheme_of(source.strip()) or "")
        return opened(source, self._home, projector, self._scratch) if opened else None
