"""The files that a model needs: its weights, and a projector if it has one."""

from pathlib import Path

from gateway.config import flags
from gateway.config.settings import ModelSettings
from gateway.core.model import Engine, OnProgress
from gateway.store.store import Store


async def fetch_files(
    store: Store, settings: ModelSettings, on_progress: OnProgress | None, engine: Engine | None = None
) -> tuple[Path, Path | None]:
    """`engine` is the one that is to run them."""
    assert settings.source is not None
    file = await store.fetch(settings.source, on_progress)
    if settings.mmproj:
        return file, await store.fetch(settings.mmproj, on_progress, projector=True)
    return file, own_projector(store, settings)


def own_projector(store: Store, settings: ModelSettings) -> Path | None:
    wanted = not flags.has(settings.args, flags.NO_PROJECTOR)
    return store.own_projector(settings.source) if wanted and settings.source else None
