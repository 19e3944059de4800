"""The second tier of saved states: the folder on disk, as the event loop uses it."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog

from gateway.promptcache.costs import MAX_SECONDS
from gateway.promptcache.folder import StateFolder, StateLabel, outdates

T = TypeVar("T")
log = structlog.get_logger()
WAIT_SECONDS = 3  # that a request waits for a listing, or for room to be made


class DiskTier:
    def __init__(self, folder: StateFolder, on_saved: Callable[[StateLabel, OSError | None], None]) -> None:
        self.folder, self._on_saved = folder, on_saved
        self.arriving: dict[asyncio.Task[None], StateLabel] = {}  # being copied or checksummed
        # Threads of its own, so that a disk which hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(4, "prompt-cache")

    @property
    def labels(self) -> dict[str, StateLabel]:
        return {name: each for name, each in self.folder.labels.items() if self.folder.is_fresh(each)}

    async def run(self, work: Callable[[], T], seconds: float | None = None) -> T:
        """Raises OSError, of which TimeoutError is one."""
        async with asyncio.timeout(seconds):
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def refresh(self, wanted: Callable[[StateLabel], bool]) -> None:
        """Takes in what other gateways have saved, and waits for the wanted states that are on their way."""
        if tasks := [task for task, label in self.arriving.items() if wanted(label)]:
            await asyncio.wait(tasks, timeout=MAX_SECONDS)
        try:
            await self.run(self.folder.refresh, WAIT_SECONDS)
        except OSError as error:
            if self.folder.labels:
                log.warning("prompt cache cannot be read", reason=describe(error))
            self.folder.labels = {}

    @contextlib.asynccontextmanager
    async def writing(self, label: StateLabel) -> AsyncIterator[Path]:
        """An empty file with room for that state. It is removed unless it is kept. Raises OSError."""
        part = await self.run(partial(self._reserve, label), WAIT_SECONDS)
        try:
            yield part
        except BaseException:
            self._threads.submit(part.unlink, True)
            raise

    def keep(self, part: Path, label: StateLabel) -> None:
        """In the background: the backend is free to go on, or to go."""
        self._arrive(label, contextlib.nullcontext(part), partial(self._commit, label))

    def copy(self, source: contextlib.AbstractContextManager[Path], label: StateLabel) -> None:
        """Keeps a state of the tier above, in the background too."""

        def write(file: Path) -> None:
            part = self._reserve(label)
            with contextlib.suppress(OSError):  # which the commit notices, and cleans up after
                shutil.copyfile(file, part)
            self._commit(label, part)

        self._arrive(label, source, write)

    async def settle(self, seconds: float | None) -> None:
        if self.arriving:
            await asyncio.wait(self.arriving, timeout=seconds)

    def _reserve(self, label: StateLabel) -> Path:
        return self.folder.reserve(label.size, partial(outdates, label))

    def _commit(self, label: StateLabel, part: Path) -> None:
        self.folder.commit(part, label, partial(outdates, label))

    def _arrive(
        self,
        label: StateLabel,
        source: contextlib.AbstractContextManager[Path],
        write: Callable[[Path], None],
    ) -> None:
        async def arrive() -> None:
            try:
                with source as file:
                    await self.run(partial(write, file))
            except OSError as error:
                self._on_saved(label, error)
            else:
                self._on_saved(label, None)

        task = asyncio.create_task(arrive())
        self.arriving[task] = label
        task.add_done_callback(self.arriving.pop)


def describe(error: Exception) -> str:
    return str(error) or "it took too long"
