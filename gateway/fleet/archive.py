"""The folder of saved states, as the event loop uses it."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog

from gateway.policy.trail import Trail
from gateway.policy.worth import guess_copying
from gateway.store.states import Label, StateFolder
from gateway.telemetry.metrics import Metrics

T = TypeVar("T")
log = structlog.get_logger()
LOOK_SECONDS = 1  # that a request waits for a listing


class Archive:
    def __init__(self, folder: StateFolder, metrics: Metrics) -> None:
        self.folder, self.metrics = folder, metrics
        self.copying = guess_copying()
        self.committing: dict[asyncio.Task[None], Label] = {}
        # Threads of its own, so that a disk which hangs holds up nothing else.
        self.threads = ThreadPoolExecutor(4, "prompt-cache")

    async def run(self, work: Callable[[], T], seconds: float | None = None) -> T:
        """Raises OSError, of which TimeoutError is one."""
        async with asyncio.timeout(seconds):
            return await asyncio.get_running_loop().run_in_executor(self.threads, work)

    def on_shelf(self, shelf: str) -> Iterator[tuple[str, Label]]:
        folder = self.folder
        return (
            (name, each)
            for name, each in folder.labels.items()
            if each.shelf == shelf and folder.is_fresh(each)
        )

    async def catch_up(self, shelf: str, trail: Trail, tokens: int, patience: float) -> None:
        """Waits for the states on their way in that hold more than so many tokens of a prompt."""
        if better := [
            task
            for task, label in self.committing.items()
            if label.shelf == shelf and label.content.reusable(trail) > tokens
        ]:
            await asyncio.wait(better, timeout=patience)

    async def refresh(self) -> None:
        try:
            await self.run(self.folder.refresh, LOOK_SECONDS)
        except OSError as error:
            if self.folder.labels:
                log.warning("prompt cache cannot be read", reason=describe(error))
            self.folder.labels = {}

    def commit(self, part: Path, label: Label) -> None:
        """In the background: the backend is free to go on, or to go."""
        task = asyncio.create_task(self._commit(part, label))
        self.committing[task] = label
        task.add_done_callback(self.committing.pop)

    def failed(self, model: str, operation: str, error: Exception) -> None:
        self.metrics.cache_operations.labels(model, operation, "error").inc()
        log.warning(f"prompt cache {operation} failed", model=model, reason=describe(error))

    async def _commit(self, part: Path, label: Label) -> None:
        try:
            await self.run(partial(self.folder.commit, part, label, partial(outdates, label)))
        except OSError as error:
            self.failed(label.model, "save", error)
        else:
            self.metrics.cache_operations.labels(label.model, "save", "ok").inc()


def outdates(new: Label, old: Label) -> bool:
    """Whether it is a later turn of the same conversation."""
    return (
        new.shelf == old.shelf
        and new.content.trail.extends(old.content.trail)
        and new.content.tokens >= old.content.prompt
    )


def describe(error: Exception) -> str:
    return str(error) or "it took too long"
