"""The files that a model needs: its weights, and a projector if it has one."""

from pathlib import Path

import structlog

from gateway.config import flags
from gateway.config.models import ModelSettings
from gateway.core.errors import GatewayError
from gateway.core.model import Engine, OnProgress
from gateway.library.models.source import Wanted, on_hub
from gateway.library.store import Store

log = structlog.get_logger()


async def fetch_files(
    store: Store,
    settings: ModelSettings,
    on_progress: OnProgress | None,
    engine: Engine | None = None,
    newest: bool = False,
) -> tuple[Path, Path | None]:
    """`engine` is the one that is to run them."""
    assert settings.source is not None
    wanted = Wanted(_wants_own_projector(settings), engine, gives_template(settings), newest)
    try:
        file = await store.fetch(settings.source, on_progress, wanted=wanted)
    except GatewayError as error:
        if (cached := store.cached(settings.source)) is None or not on_hub(settings.source):
            raise
        file = cached
        log.warning("serving without its projector", source=settings.source, reason=error.message)
    if settings.mmproj:
        return file, await store.fetch(settings.mmproj, on_progress, projector=True)
    return file, own_projector(store, settings)


def own_projector(store: Store, settings: ModelSettings) -> Path | None:
    wanted = _wants_own_projector(settings)
    return store.own_projector(settings.source) if settings.source and wanted else None


def gives_template(settings: ModelSettings) -> bool:
    return flags.has(settings.args, flags.TEMPLATE + flags.TEMPLATE_FILE)


def _wants_own_projector(settings: ModelSettings) -> bool:
    return not settings.mmproj and not flags.has(settings.args, flags.NO_PROJECTOR + flags.PROJECTOR)
