"""Background tasks that belong to an object and not to a request."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import structlog

T = TypeVar("T")


class Tasks(set[asyncio.Task[Any]]):
    """The tasks that still run. A failure is logged, unless it is of an `expected` type."""

    def __init__(self, *expected: type[Exception]) -> None:
        self._expected = expected

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reap)
        return task

    async def cancel(self) -> None:
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, self._expected):
            structlog.get_logger().error("a background task failed", exc_info=error)
