"""Costly work for which a backend needs no slot: rendering a long history, and tokenizing a long text.

llama-server does any number of these at once, and finishes each even if its client has left.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from gateway.core.errors import Code, GatewayError
from gateway.core.share import FairShare
from gateway.core.types import Json
from gateway.dialects.conversation import MANY_MESSAGES
from gateway.request.rendering import loops
from gateway.request.stages import Admitted

T = TypeVar("T")
LONG_TEXT = 256 * 1024


class SlotlessQueue:
    def __init__(self) -> None:
        self._share = FairShare((os.cpu_count() or 1) // 2 + 1)

    async def run(self, request: Admitted, body: Json, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """`work` sends `body` to a backend. If that is costly, it takes its turn and keeps it to the end."""
        if not _is_costly(request, body):
            return await work()
        key, settings = request.sender.key, request.settings
        if not await self._share.take_within(key, 1, settings.limits.queue, settings.timeouts.queue):
            raise GatewayError(Code.QUEUE_FULL, "too many long prompts wait to be counted", retry_after=1)
        task = asyncio.create_task(work())
        try:
            return await asyncio.shield(task)
        finally:
            task.add_done_callback(lambda _: self._share.give_back(key))
            await asyncio.gather(task, return_exceptions=True)


def _is_costly(request: Admitted, body: Json) -> bool:
    """Raises `request_too_large` for what would take so long that its backend would seem to hang."""
    if request.dialect.templated and "messages" in body:
        (rounds := loops(body)).check()
        return max(rounds) > MANY_MESSAGES
    return isinstance(text := body.get("content"), list | str) and len(text) > LONG_TEXT
