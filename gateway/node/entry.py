"""The catalog's record of a model."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.models import ModelSettings
from gateway.core.errors import GatewayError
from gateway.core.model import Card, Engine, EngineChoice, OnProgress, Progress
from gateway.fleet.base import Model
from gateway.library.models.header import identify
from gateway.node.speeds import Speedometer
from gateway.placement.command import Launch
from gateway.placement.place import Shares
from gateway.placement.plan import Plan

# These change how requests are treated, and not what runs.
WITHOUT_RESTART = {"aliases", "repair", "overflow", "checked", "keep_alive", "preload", "pinned"}
WITHOUT_RESTART |= {"defaults", "overrides", "fallback", "spill_after"}


@dataclass(eq=False, slots=True)
class Entry:
    """A model under one set of settings and one engine: its plan, its files and how its loads went."""

    model: Model
    choice: EngineChoice = None
    engine: Engine | None = None  # that `choice` stood for when it was first prepared
    card: Card | None = None
    template: str | None = None  # that its `args` give
    own_projector: bool = False
    context: int | None = None  # that a request will get once it is loaded
    plan: Plan | None = None
    launches: tuple[Launch, ...] = ()  # one for each of the plan's layouts
    files: dict[Path, str] = field(default_factory=dict)  # the identities that the plan was made for
    basis: tuple[int, int] = (0, 0)  # and the revisions of the catalog and of the hardware
    processes: int = 0
    serving: int = 0  # those of them that are up
    proven: bool = False  # a process has been up
    shrinks: int = 0  # since its last load that succeeded
    mtp_failed: bool = False  # the engine could not load its MTP head
    resolved_at: float = 0
    void_until: float = 0  # requests that came by then were checked against a file that is gone
    error: GatewayError | None = None
    preparing: asyncio.Task[None] | None = None
    fetching: Progress | None = None  # the latest step of `preparing`
    speedometer: Speedometer = field(default_factory=Speedometer)
    watchers: list[OnProgress] = field(default_factory=list)

    @property
    def replaced(self) -> bool:
        return any(identify(path) != identity for path, identity in self.files.items())

    @property
    def lost_engine(self) -> bool:
        """Whether its engine was removed while it was not loaded."""
        return self.engine is not None and not self.processes and not self.engine.server.exists()

    def launch_on(self, shares: Shares) -> Launch:
        assert self.plan is not None
        return self.launches[[list(layout) for layout in self.plan.layouts].index(list(shares))]

    def runs(self, settings: ModelSettings, choice: EngineChoice, installed: Engine | None) -> bool:
        """Whether its processes are what these settings ask for. `installed` is what `choice` is now."""
        own = self.model.settings
        keys = ModelSettings.model_fields.keys() - WITHOUT_RESTART - {"llama_server", "llama_build"}
        if any(getattr(own, key) != getattr(settings, key) for key in keys):
            return False
        if self.engine and installed:
            return self.engine.identity == installed.identity
        return bool(settings.urls) or (self.choice == choice and (not self.engine or bool(self.processes)))

    def drop(self) -> None:
        if self.preparing and self.preparing is not asyncio.current_task():
            self.preparing.cancel()
