"""A node's prompt cache: the saved states, and a slot manager for each backend whose slots it owns."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from gateway.backend.backend import Backend
from gateway.config import flags
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Kind, name_key
from gateway.core.sender import ANONYMOUS
from gateway.library.store import default_root
from gateway.placement.command import Launch
from gateway.promptcache.folder import StateFolder, StateLabel
from gateway.promptcache.manager import SlotManager
from gateway.promptcache.memory import MemoryTier
from gateway.promptcache.slot_api import SlotApi
from gateway.promptcache.spec import (
    CACHE_RAM,
    StateSpec,
    forgetful,
    has_draft,
    loses_nothing,
    reuses_inputs,
    spec_of,
)
from gateway.promptcache.tiers import Tiers, describe
from gateway.telemetry.metrics import Metrics

log = structlog.get_logger()
TIDY_SECONDS = 60
MEMORY_PER_BACKEND = 8 << 30  # as llama-server would take
# Fronts are told of this many conversations, each long enough to be worth loading a model for.
REPORTED, REPORTED_TOKENS = 512, 1024


class CacheSetup(NamedTuple):
    """The prompt cache's part in how a llama-server is started."""

    args: tuple[str, ...]  # in place of the model's
    spec: StateSpec | None = None  # None if the server keeps its slots
    ram: int = 0  # the bytes of the server's own cache
    shared: bool = False  # it would let one owner benefit from another's prompts


class PromptCache:
    def __init__(self, settings: Settings, spare: Callable[[], int], metrics: Metrics) -> None:
        """`spare` gives the system memory that no model has."""
        self._spare, self._given = spare, settings.prompt_cache
        given, folder = self._given, None
        if given and given.size:
            folder = StateFolder(given.dir or default_root() / "prompts", given.size, given.max_age)
            metrics.cache_bytes.set_function(lambda: sum(each.size for each in folder.labels.values()))
        self.managers: dict[Backend, SlotManager] = {}
        self.memory = MemoryTier(lambda: min(MEMORY_PER_BACKEND * max(len(self.managers), 1), spare() // 2))
        self._tiers = Tiers(self.memory, folder, metrics)
        self._owners: set[str] = set()
        self._reported: tuple[object, str] = None, ""
        metrics.cache_memory_bytes.set_function(lambda: self.memory.used)
        self.configure(settings)

    @property
    def isolates(self) -> bool:
        """Whether there have been several owners since the start."""
        return len(self._owners) > 1 and not self._settings.shares_prompts

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._owners |= {key.identity for key in settings.api_keys}
        self._owners |= {ANONYMOUS} if settings.anonymous or not settings.api_keys else set()
        self._owners |= {"a front's key", "another"} if settings.cluster_secret else set()
        # A backend goes on from a state that it computed with other adapters, and does not say so.
        for manager in self.managers.values() if "lora" in settings.open else ():
            if manager.spec.adapters:
                _obstruct(manager, "`lora` is open")

    async def set_up(self, launch: Launch, cwd: Path) -> CacheSetup:
        """With one owner and no disk, the server keeps its slots wherever its own cache might do better."""
        args, off = launch.args, (CACHE_RAM[1], "0")
        if launch.model.card.kind is not Kind.CHAT:
            if not (self.isolates and reuses_inputs(launch)):
                return CacheSetup((*args, *off), shared=reuses_inputs(launch))
            # Such a request cannot be sent to a given slot, so there is only one.
            args = (*args, "--parallel", "1")
        private = forgetful(args)
        if self.isolates or self._tiers.disk or loses_nothing(launch):
            args = private if self.isolates else args
            spec = await asyncio.to_thread(spec_of, launch, cwd)
            return CacheSetup((*args, *off), spec, shared=args != private)
        if (given := flags.number(args, CACHE_RAM)) is not None:
            return CacheSetup(args, ram=given << 20, shared=True)
        mebibytes = min(MEMORY_PER_BACKEND, self._spare() // 4) >> 20
        return CacheSetup((CACHE_RAM[1], str(mebibytes), *args), ram=mebibytes << 20, shared=True)

    async def attach(
        self, launch: Launch, cwd: Path, setup: CacheSetup, backend: Backend, folder: Path
    ) -> None:
        """Once it has loaded. `folder` is its own, for links to states. Raises TransportError."""
        if setup.spec is None:
            return
        api = SlotApi(backend, folder, lambda: self._settings.timeouts.stall)
        manager = SlotManager(launch.name, backend, api, setup.spec, self._tiers, self.managers.values())
        try:
            if setup.spec != await asyncio.to_thread(spec_of, launch, cwd):
                _obstruct(manager, "one of its files changed while it loaded")
            elif has_draft(launch) and not manager.obstacle and not await api.saves_drafts():
                _obstruct(manager, "this engine does not save the state of a draft")
        except (OSError, GatewayError) as error:
            _obstruct(manager, describe(error))
        self.managers[backend] = manager
        self.configure(self._settings)

    def note_on(self, backend: Backend, remote: bool) -> str | None:
        """For the status: why conversations on this backend are read again."""
        if remote and self.isolates:
            return (
                "every prompt is read anew, as keys cannot be kept apart on a server behind `urls`. "
                "`prompt_cache: {share: true}` lets them reuse each other's prompts"
            )
        manager = self.managers.get(backend)
        reason = manager.obstacle if manager else None
        if manager and not (self._tiers.disk or min(manager.spec.memory, self.memory.limit())):
            reason = reason or "there is no memory for it, and no `prompt_cache` on disk"
        return reason and f"a conversation that loses its slot is read anew: {reason}"

    async def save_all(self, backend: Backend) -> None:
        """Before it is stopped. Its model gives back its memory, so what has no place on disk is dropped."""
        if manager := self.managers.get(backend):
            await manager.finish(self._given.max_wait if self._given else 0)
            if not any(each.model == manager.model and not each.obstacle for each in self.managers.values()):
                self.memory.remove(lambda label: label.model == manager.model)

    def detach(self, backend: Backend) -> None:
        """After a crash its states stay, for the next process."""
        if manager := self.managers.pop(backend, None):
            manager.close()

    async def clear(self, model: str | None, key: str | None) -> int:
        """Returns how many conversations it found."""
        names = key, key and key.encode("unicode_escape").decode()  # as in files that fronts caused

        def is_meant(name: str) -> bool:
            return name_key(model or name) == name_key(name)

        def matches(label: StateLabel) -> bool:
            return (key is None or label.key in names) and is_meant(label.model)

        forgetting = (each.forget(key) for each in self.managers.values() if is_meant(each.model))
        found = sum(await asyncio.gather(*forgetting)) + self.memory.remove(matches)
        if disk := self._tiers.disk:
            await self._tiers.settle(None)
            try:
                found += await self._tiers.run(partial(disk.clear, matches))
            except OSError as error:
                message = f"the prompt cache cannot be cleared: {describe(error)}"
                raise GatewayError(Code.INTERNAL_ERROR, message) from None
        return found

    def report(self) -> str:
        """For fronts: words of the form CONVERSATION:TOKENS, for what is on disk."""
        if self._tiers.disk and self._reported[0] is not (labels := self._tiers.disk.labels):
            long = [each for each in labels.values() if each.content.tokens >= REPORTED_TOKENS]
            latest = sorted(long, key=lambda each: each.written)[-REPORTED:]
            words = (f"{each.conversation:x}:{each.content.tokens}" for each in latest)
            self._reported = labels, " ".join(words)
        return self._reported[1]

    async def tidy_forever(self) -> None:
        orphans: set[str] = set()
        while True:
            # What a backend left at a crash, if none has taken its place since the last look.
            before, running = orphans, {each.model for each in self.managers.values()}
            orphans = {label.model for label in self.memory.labels.values()} - running
            self.memory.remove(lambda label: label.model in before & orphans)  # noqa: B023
            if disk := self._tiers.disk:
                try:
                    await self._tiers.run(disk.tidy)
                except OSError as error:
                    log.warning("prompt cache cannot be tidied", reason=describe(error))
            half_life = max(self._given.max_age / 2, 1) if self._given else TIDY_SECONDS
            await asyncio.sleep(min(TIDY_SECONDS, half_life))

    async def close(self) -> None:
        """Before the backends are stopped."""
        await asyncio.gather(*map(self.save_all, self.managers))
        if self._given:
            await self._tiers.settle(self._given.max_wait)
        self.memory.remove(lambda _: True)


def _obstruct(manager: SlotManager, reason: str) -> None:
    if not manager.obstacle:
        manager.obstacle = reason
        log.warning("prompt cache is off for this backend", model=manager.model, reason=reason)
