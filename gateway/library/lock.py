"""A file lock that can be awaited. The kernel frees it when its holders die, so it is never stale."""

import asyncio
import fcntl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import structlog

_POLL_SECONDS = 0.1


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[int]:
    """Yields the descriptor. A child that inherits it holds the lock too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        if not try_lock(file.fileno()):
            structlog.get_logger().info("waiting for another download", lock=str(path))
            # A thread blocked in flock could not be cancelled.
            while not try_lock(file.fileno()):
                await asyncio.sleep(_POLL_SECONDS)
        yield file.fileno()


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
