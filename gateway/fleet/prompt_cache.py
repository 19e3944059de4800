"""A node's prompt cache: one folder of saved states, and a keeper for each backend that can use it."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

import structlog

from gateway.config.settings import PromptCacheSettings, Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Kind, name_key
from gateway.fleet.archive import Archive, describe
from gateway.fleet.keeper import Keeper
from gateway.fleet.state_terms import SAVE_PATH, Terms, obstacle, terms_of
from gateway.store.states import Label, StateFolder
from gateway.store.store import default_root
from gateway.supervisor.command import Launch
from gateway.telemetry.metrics import Metrics
from gateway.upstream.backend import Backend

log = structlog.get_logger()
TIDY_SECONDS = 60
DISK_SECONDS = 5
# Fronts are told of this many conversations, each long enough to be worth loading a model for.
REPORTED, REPORTED_TOKENS = 512, 1024


class PromptCache:
    def __init__(
        self, given: PromptCacheSettings, settings: Callable[[], Settings], metrics: Metrics
    ) -> None:
        self.given, self._settings = given, settings
        self._folder = StateFolder(given.dir or default_root() / "prompts", given.size, given.max_age)
        self._archive = Archive(self._folder, metrics)
        self.keepers: dict[Backend, Keeper] = {}
        self._reported: tuple[object, str] = None, ""
        metrics.cache_bytes.set_function(lambda: sum(each.size for each in self._folder.labels.values()))

    async def prepare(self, launch: Launch, cwd: Path) -> tuple[Terms | None, list[str]]:
        """Before a backend starts: the terms of its states if it can keep any, and the flags for that."""
        if launch.model.card.kind is not Kind.CHAT:
            return None, []
        if not (reason := obstacle(launch)):
            try:
                await self._archive.run(self._folder.prepare, DISK_SECONDS)
                terms = await self._archive.run(partial(terms_of, launch, cwd), DISK_SECONDS)
                return terms, [SAVE_PATH, str(self._folder.path)]
            except OSError as error:
                reason = describe(error)
        log.warning("prompt cache is off for this backend", model=launch.name, reason=reason)
        return None, []

    async def attach(self, launch: Launch, cwd: Path, terms: Terms, backend: Backend) -> None:
        """Once it has loaded, unless a file was replaced meanwhile."""
        try:
            if terms != await self._archive.run(partial(terms_of, launch, cwd), DISK_SECONDS):
                raise OSError("one of its files changed while it loaded")
        except OSError as error:
            log.warning("prompt cache is off for this backend", model=launch.name, reason=describe(error))
        else:
            self.keepers[backend] = Keeper(
                launch.name, backend, terms, self._archive, lambda: [*self.keepers.values()]
            )
            self.heed_settings()

    async def save_all(self, backend: Backend) -> None:
        """Before it is stopped."""
        if keeper := self.keepers.get(backend):
            await keeper.saver.finish(self.given.max_wait)

    def detach(self, backend: Backend) -> None:
        if keeper := self.keepers.pop(backend, None):
            keeper.saver.close()

    def heed_settings(self) -> None:
        """A backend goes on from a state that it computed with other adapters, and does not say so."""
        for keeper in self.keepers.values() if "lora" in self._settings().open else ():
            if keeper.terms.adapters and not keeper.saver.closed:
                keeper.saver.close()
                log.warning(
                    "prompt cache is off for this backend", model=keeper.model, reason="`lora` is open"
                )

    async def clear(self, model: str | None, key: str | None) -> None:
        def matches(label: Label) -> bool:
            return key in (None, label.key) and name_key(model or label.model) == name_key(label.model)

        keepers = [
            each for each in self.keepers.values() if name_key(model or each.model) == name_key(each.model)
        ]
        for keeper in keepers:
            keeper.forget(key)
        await asyncio.gather(*(asyncio.wait(each.saver.tasks) for each in keepers if each.saver.tasks))
        await self._settle(None)
        try:
            await self._archive.run(partial(self._folder.clear, matches))
        except OSError as error:
            raise GatewayError(
                Code.INTERNAL_ERROR, f"the prompt cache cannot be cleared: {describe(error)}"
            ) from None

    def report(self) -> str:
        """For fronts: words of the form CONVERSATION:TOKENS."""
        if self._reported[0] is not (labels := self._folder.labels):
            long = [each for each in labels.values() if each.content.tokens >= REPORTED_TOKENS]
            latest = sorted(long, key=lambda each: each.written)[-REPORTED:]
            self._reported = (
                labels,
                " ".join(f"{each.conversation:x}:{each.content.tokens}" for each in latest),
            )
        return self._reported[1]

    async def tidy_forever(self) -> None:
        while True:
            try:
                await self._archive.run(self._folder.tidy)
            except OSError as error:
                log.warning("prompt cache cannot be tidied", reason=describe(error))
            await asyncio.sleep(min(TIDY_SECONDS, max(self.given.max_age / 2, 1)))

    async def close(self) -> None:
        """Before the backends are stopped."""
        await asyncio.gather(*map(self.save_all, self.keepers))
        await self._settle(self.given.max_wait)

    async def _settle(self, seconds: float | None) -> None:
        if self._archive.committing:
            await asyncio.wait(self._archive.committing, timeout=seconds)
