"""A node's saved states, in memory and on disk, as one store that never blocks the event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import structlog

from gateway.promptcache.costs import MAX_SECONDS, guess_copying
from gateway.promptcache.folder import StateFolder, StateLabel, outdates
from gateway.promptcache.hashes import PrefixHashes
from gateway.promptcache.memory import MemoryTier
from gateway.telemetry.metrics import Metrics

T = TypeVar("T")
log = structlog.get_logger()
WAIT_SECONDS = 3  # that a request waits for a listing, or for room to be made
Tier = Literal["memory", "disk"]
Write = Callable[[Path], Awaitable[StateLabel]]  # has a backend fill the file, and describes what it wrote


class SavedState(NamedTuple):
    tier: Tier
    name: str
    label: StateLabel


class Tiers:
    def __init__(self, memory: MemoryTier, disk: StateFolder | None, metrics: Metrics) -> None:
        self.memory, self.disk, self.metrics = memory, disk, metrics
        # These outlive a backend, since the next one decides on a restore before it has copied.
        self.copying = {"memory": guess_copying(), "disk": guess_copying()}
        self._arriving: dict[asyncio.Task[None], StateLabel] = {}  # being copied to the disk, or checksummed
        # Threads of its own, so that a disk which hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(4, "prompt-cache")

    def under(self, shelf: str) -> Iterator[SavedState]:
        """The states of one owner under one spec, those in memory first."""
        for name, label in self.memory.labels.items():
            if label.shelf == shelf:
                yield SavedState("memory", name, label)
        if self.disk:
            for name, label in self.disk.labels.items():
                if label.shelf == shelf and self.disk.is_fresh(label):
                    yield SavedState("disk", name, label)

    def kept(self, shelf: str, hashes: PrefixHashes, tier: Tier | None = None) -> int:
        """The most tokens of a prompt that a state has, counting those that are on their way."""
        labels = [each.label for each in self.under(shelf) if tier in (None, each.tier)]
        if tier != "memory":
            labels += [each for each in self._arriving.values() if each.shelf == shelf]
        return max((each.content.reusable(hashes) for each in labels), default=0)

    async def refresh(self, wanted: Callable[[StateLabel], bool]) -> None:
        """Takes in what other gateways have saved, and waits for the wanted states that are on their way."""
        assert self.disk is not None
        await self.settle(MAX_SECONDS, wanted)
        try:
            await self.run(self.disk.refresh, WAIT_SECONDS)
        except OSError as error:
            if self.disk.labels:
                log.warning("prompt cache cannot be read", reason=describe(error))
            self.disk.labels = {}

    async def settle(
        self, seconds: float | None, wanted: Callable[[StateLabel], bool] = lambda _: True
    ) -> None:
        """Waits for the states that are on their way to the disk."""
        if tasks := [task for task, label in self._arriving.items() if wanted(label)]:
            await asyncio.wait(tasks, timeout=seconds)

    async def save(self, tier: Tier, expected: StateLabel, write: Write) -> None:
        """Raises OSError, and whatever `write` raises."""
        if tier == "disk":
            assert self.disk is not None
            part = await self.run(partial(self.disk.reserve, expected), WAIT_SECONDS)
            try:
                self._arrive(await write(part), nullcontext(part), self.disk.commit)
            except BaseException:
                self._threads.submit(part.unlink, True)
                raise
            return
        self.memory.remove(partial(outdates, expected))
        with self.memory.writing(expected.size) as file:
            self.memory.keep(file, await write(file))
        self.memory.trim()
        self.count(expected.model, "save", tier)
        if not self._arriving and 2 * self.memory.used > self.memory.limit():
            self.write_back(lambda _: True, most=1)  # before memory runs out, and the oldest is lost

    def write_back(self, matches: Callable[[StateLabel], bool], most: int | None = None) -> None:
        """Begins to copy to the disk what is only in memory, the oldest first."""
        if self.disk is None:
            return
        due = [
            (name, label)
            for name, label in self.memory.labels.items()
            if matches(label) and self.kept(label.shelf, label.content.hashes, "disk") < label.content.tokens
        ]
        for name, label in due[:most]:
            self._arrive(label, self.memory.reading(name, touch=False), self.disk.copy)

    @asynccontextmanager
    async def reading(self, saved: SavedState) -> AsyncIterator[Path]:
        """Raises OSError if it is damaged."""
        if self.disk and saved.tier == "disk":
            yield await self.run(partial(self.disk.check_out, saved.name, saved.label), 4 * MAX_SECONDS)
        else:
            with self.memory.reading(saved.name) as file:
                yield file

    async def discard(self, saved: SavedState) -> None:
        self.memory.remove(lambda label: label is saved.label)
        if self.disk and saved.tier == "disk":
            with suppress(OSError):
                await self.run(partial(self.disk.remove, saved.name), 1)

    async def run(self, work: Callable[[], T], seconds: float | None = None) -> T:
        """Does work on the disk. Raises OSError, of which TimeoutError is one."""
        async with asyncio.timeout(seconds):
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def count(self, model: str, operation: str, tier: Tier, error: Exception | None = None) -> None:
        name = operation if tier == "disk" else f"{operation}_memory"
        self.metrics.cache_operations.labels(model, name, "error" if error else "ok").inc()
        if error:
            log.warning(f"prompt cache {operation} failed", model=model, tier=tier, reason=describe(error))

    def _arrive(
        self,
        label: StateLabel,
        source: AbstractContextManager[Path],
        keep: Callable[[Path, StateLabel], None],
    ) -> None:
        """Has the folder `keep` a file, in the background: the backend is free to go on, or to go."""

        async def arrive() -> None:
            try:
                with source as file:
                    await self.run(partial(keep, file, label))
                self.count(label.model, "save", "disk")
            except OSError as error:
                self.count(label.model, "save", "disk", error)

        task = asyncio.create_task(arrive())
        self._arriving[task] = label
        task.add_done_callback(self._arriving.pop)


def describe(error: Exception) -> str:
    return str(error) or "it took too long"
