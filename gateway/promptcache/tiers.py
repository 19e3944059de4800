"""A node's saved states, in memory and on disk, as one store."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import structlog

from gateway.promptcache.costs import MAX_SECONDS, guess_copying
from gateway.promptcache.disk import DiskTier, describe
from gateway.promptcache.folder import StateFolder, StateLabel, outdates
from gateway.promptcache.hashes import PrefixHashes
from gateway.promptcache.memory import MemoryTier
from gateway.telemetry.metrics import Metrics

log = structlog.get_logger()
Tier = Literal["memory", "disk"]
Write = Callable[[Path], Awaitable[StateLabel]]  # has a backend fill the file, and describes what it wrote


class SavedState(NamedTuple):
    tier: Tier
    name: str
    label: StateLabel


class Tiers:
    def __init__(self, memory: MemoryTier, folder: StateFolder | None, metrics: Metrics) -> None:
        self.memory, self.metrics = memory, metrics
        self.disk = DiskTier(folder, self._note_arrival) if folder else None
        # These outlive a backend, since the next one decides on a restore before it has copied.
        self.copying = {"memory": guess_copying(), "disk": guess_copying()}

    def under(self, shelf: str) -> Iterator[SavedState]:
        """The states of one owner under one spec, those in memory first."""
        tiers: dict[Tier, MemoryTier | DiskTier | None] = {"memory": self.memory, "disk": self.disk}
        for tier, held in tiers.items():
            for name, label in held.labels.items() if held else ():
                if label.shelf == shelf:
                    yield SavedState(tier, name, label)

    def kept(self, shelf: str, hashes: PrefixHashes, tier: Tier | None = None) -> int:
        """The most tokens of a prompt that a state has, counting those that are on their way."""
        labels = [each.label for each in self.under(shelf) if tier in (None, each.tier)]
        if self.disk and tier != "memory":
            labels += [each for each in self.disk.arriving.values() if each.shelf == shelf]
        return max((each.content.reusable(hashes) for each in labels), default=0)

    async def save(self, tier: Tier, expected: StateLabel, write: Write) -> None:
        """Raises OSError, and whatever `write` raises."""
        if tier == "disk":
            assert self.disk is not None
            async with self.disk.writing(expected) as part:
                self.disk.keep(part, await write(part))
            return
        self.memory.remove(partial(outdates, expected))
        with self.memory.writing(expected.size) as file:
            self.memory.keep(file, await write(file))
        self.memory.trim()
        self.count(expected.model, "save", tier)
        if self.disk and not self.disk.arriving and 2 * self.memory.used > self.memory.limit():
            self.write_back(lambda _: True, most=1)  # before memory runs out, and the oldest is lost

    def write_back(self, matches: Callable[[StateLabel], bool], most: int | None = None) -> None:
        """Begins to copy to the disk what is only in memory, the oldest first."""
        due = [
            (name, label)
            for name, label in self.memory.labels.items()
            if matches(label) and self.kept(label.shelf, label.content.hashes, "disk") < label.content.tokens
        ]
        for name, label in due[:most] if self.disk else ():
            assert self.disk is not None
            self.disk.copy(self.memory.reading(name, touch=False), label)

    @contextlib.asynccontextmanager
    async def reading(self, saved: SavedState) -> AsyncIterator[Path]:
        """Raises OSError if it is damaged."""
        if saved.tier == "memory":
            with self.memory.reading(saved.name) as file:
                yield file
        else:
            assert self.disk is not None
            yield await self.disk.run(partial(self.disk.folder.check_out, *saved[1:]), 4 * MAX_SECONDS)

    async def discard(self, saved: SavedState) -> None:
        self.memory.remove(lambda label: label is saved.label)
        if self.disk and saved.tier == "disk":
            with contextlib.suppress(OSError):
                await self.disk.run(partial(self.disk.folder.remove, saved.name), 1)

    def count(self, model: str, operation: str, tier: Tier, error: Exception | None = None) -> None:
        name = operation if tier == "disk" else f"{operation}_memory"
        self.metrics.cache_operations.labels(model, name, "error" if error else "ok").inc()
        if error:
            log.warning(f"prompt cache {operation} failed", model=model, tier=tier, reason=describe(error))

    def _note_arrival(self, label: StateLabel, error: OSError | None) -> None:
        self.count(label.model, "save", "disk", error)
