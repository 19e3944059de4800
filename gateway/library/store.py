"""The cache of engines and models: what the rest of the gateway asks for a file."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from gateway.core.errors import GatewayError
from gateway.core.model import Engine, EngineChoice, OnProgress
from gateway.library.answers import ProbeCache
from gateway.library.engines.engines import Engines
from gateway.library.failure import unavailable, writing_to
from gateway.library.models.huggingface import HubModel
from gateway.library.models.ollama import OllamaModel

LAYOUT = "v1"  # see docs/reference/storage.md. A layout that older releases would misread takes a new name


class Source(Protocol):
    """A model or a projector that is named `SCHEME:...`. Its methods raise only GatewayError or OSError."""

    def find(self) -> Path | None:
        """Its GGUF, if that is on this machine and whole."""

    def own_projector(self) -> Path | None:
        """The projector that came with it."""

    async def fetch(self, report: OnProgress | None, with_projector: bool, engine: Engine | None) -> Path: ...


# By scheme. Each takes the source, the cache's folder, whether a projector is meant, and `Store._scratch`.
SOURCES: dict[str, Callable[[str, Path, bool, Path | None], Source]] = {
    "hf": HubModel.open,
    "ollama": OllamaModel.open,
}


def default_root() -> Path:
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if chosen.is_absolute():  # the XDG specification has any other value ignored
        return chosen / "llama-gateway"
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "llama-gateway"


class Store:
    """The cache of engines and models. Processes may share it, and what it holds needs no write access."""

    _scratch: Path | None = None  # if set, a source may put only a model's header there, and fetch no more

    def __init__(self, root: Path | None = None) -> None:
        self.root = (root or default_root()).absolute()
        self._home = self.root / LAYOUT
        self.answers = ProbeCache(self._home / "answers")
        self.engines = Engines(self._home / "engines")

    async def engine(self, choice: EngineChoice = None, on_progress: OnProgress | None = None) -> Engine:
        return await self.engines.get(choice, on_progress)

    async def fetch(
        self,
        source: str,
        on_progress: OnProgress | None = None,
        *,
        projector: bool = False,
        with_projector: bool = False,
        engine: Engine | None = None,
    ) -> Path:
        """The GGUF (its first shard) for a path or for `hf:owner/repo[:quant]`.

        `projector` picks a projector in place of a model, and `with_projector` brings a model's own along.
        A model whose architecture `engine` lacks is refused before its weights are downloaded.
        """
        if remote := self._source(source, projector):
            with writing_to(self.root):
                return await remote.fetch(on_progress, with_projector, engine)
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

    def _source(self, source: str, projector: bool) -> Source | None:
        """None for a path."""
        scheme, colon, _ = source.strip().lower().partition(":")
        opened = SOURCES.get(scheme) if colon else None
        return opened(source, self._home, projector, self._scratch) if opened else None


class HeaderStore(Store):
    """A store for planning, which fetches only the headers of models that are not cached, into `scratch`."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._scratch = scratch
