"""Notices when the files behind the configuration change."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

POLL_SECONDS = 0.5


async def changes(paths: Callable[[], list[Path]]) -> AsyncIterator[None]:
    """Yields once a change has settled, so that a half-written file is not read.

    Polling also sees Kubernetes swap the symbolic link of a mounted ConfigMap.
    """
    applied = previous = _stamps(paths())
    while True:
        await asyncio.sleep(POLL_SECONDS)
        current = _stamps(paths())
        if current == previous != applied:
            applied = current
            yield
        previous = current


def _stamps(paths: list[Path]) -> dict[Path, tuple[int, int, int]]:
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found = path.stat()
            stamps[path] = found.st_ino, found.st_ctime_ns, found.st_size  # a chmod counts too
    return stamps
