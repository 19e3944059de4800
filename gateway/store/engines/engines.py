"""The engines in the cache, and which of them a config's choice stands for."""

from pathlib import Path

from gateway.core.errors import GatewayError
from gateway.core.model import Engine, EngineChoice, OnProgress
from gateway.store import conda
from gateway.store.engines.gpu import detect_gpus, variants_for
from gateway.store.engines.locate import locate
from gateway.store.failure import unavailable

CONDA_BUILD = 9222


class Engines:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find(self, choice: EngineChoice) -> Engine | None:
        """What `get` would return without installing anything. It only reads a few small files."""
        if not isinstance(choice, Path):
            choice = self._prefix(int(choice or CONDA_BUILD)) / "bin" / "llama-server"
        try:
            return locate(choice)
        except GatewayError:
            return None

    async def get(self, choice: EngineChoice, on_progress: OnProgress | None = None) -> Engine:
        """The engine for a choice, which is installed first if need be."""
        if not isinstance(choice, Path):
            choice = await self._install(int(choice or CONDA_BUILD), on_progress)
        return locate(choice)

    def _prefix(self, build: int) -> Path:
        return self._folder / f"{build}-{variants_for(detect_gpus())[0]}"

    async def _install(self, build: int, on_progress: OnProgress | None) -> Path:
        prefix = self._prefix(build)
        best, *others = ([f"llama.cpp {build}.* {variant}*"] for variant in variants_for(detect_gpus()))
        try:
            await conda.install(best, prefix, on_progress, fallbacks=others, label=f"llama.cpp {build}")
        except GatewayError as error:
            raise unavailable(f"{error} `llama_server:` names a llama-server of your own.") from error
        server = prefix / "bin" / "llama-server"
        if not server.exists():
            raise unavailable(f"{prefix} has no llama-server. Remove the folder, or choose a newer build.")
        return server
