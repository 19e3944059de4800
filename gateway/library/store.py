"""The cache of engines and models: what the rest of the gateway asks for a file."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from gateway.core.errors import GatewayError
from gateway.core.model import Engine, EngineChoice, OnProgress
from gateway.library.answers import Answers
from gateway.library.engines.engines import Engines
from gateway.library.failure import unavailable, writing_to
from gateway.library.job import run_job
from gateway.library.lock import locked
from gateway.library.models.shelf import Shelf
from gateway.library.models.source import HubSource, on_hub

LAYOUT = "v1"  # docs/models.md describes it; a layout that older releases would misread takes a new name


def default_root() -> Path:
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if chosen.is_absolute():  # the XDG specification has any other value ignored
        return chosen / "llama-gateway"
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "llama-gateway"


class Store:
    """Safe to share between tasks and processes. What is cached needs no network and no write access."""

    _hollow = False

    def __init__(self, root: Path | None = None) -> None:
        self.root = (root or default_root()).absolute()
        self._home = self.root / LAYOUT
        self.answers = Answers(self._home / "answers")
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

        def here() -> Path | None:
            # A hollow projector must never join a real model.
            completes = with_projector and on_hub(source) and not self._hollow
            partly = completes and self._shelf(source, False).lacks_projector()
            return None if partly else self.cached(source, projector=projector)

        if found := here():
            return found
        if not on_hub(source):
            raise unavailable(f"{source} is not a file. Name a GGUF file, or a repository as hf:owner/repo.")
        shelf = self._shelf(source, projector)
        with writing_to(self.root):
            async with locked(shelf.folder / ".lock") as lock:
                if here() is None:
                    await run_job(
                        "download",
                        {
                            "models": str(shelf.models),
                            "source": source,
                            "projector": projector,
                            "hollow": self._hollow,
                            "with_projector": with_projector,
                            "server": str(engine.server) if engine else None,
                        },
                        scratch=shelf.folder / ".partial",
                        lock=lock,
                        on_progress=on_progress,
                    )
                if found := shelf.find():
                    return found
        raise unavailable(f"{source} was removed from {self.root} while it was being fetched. Try again.")

    def cached(self, source: str, *, projector: bool = False) -> Path | None:
        """What `fetch` would return at once, if anything. Never raises: `fetch` says what is wrong."""
        try:
            if on_hub(source):
                return self._shelf(source, projector).find()
            return Path(source).absolute() if Path(source).is_file() else None
        except (GatewayError, OSError):
            return None

    def own_projector(self, source: str) -> Path | None:
        """The projector that came with a fetched model."""
        return self._shelf(source, False).own_projector() if on_hub(source) else None

    def _shelf(self, source: str, projector: bool) -> Shelf:
        return Shelf(self._home / "models", HubSource.parse(source), projector)


class HeaderStore(Store):
    """For planning. In place of a model that is not cached, it puts a hollow copy into `scratch`."""

    _hollow = True

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._scratch = scratch

    def _shelf(self, source: str, projector: bool) -> Shelf:
        shelf = super()._shelf(source, projector)
        return shelf if shelf.find() else replace(shelf, models=self._scratch)
