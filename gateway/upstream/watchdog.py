"""Notices a backend that has stopped making progress on a request."""

import asyncio
import time
from collections.abc import Callable

from gateway.upstream.backend import Backend
from gateway.upstream.http import Exchange, Stalled

NOTICE_SECONDS = 1  # llama-server waits this long for a result before it looks for a hang-up


class Watchdog:
    """`heard` gives the time of the last real event. A slow client plays no part: nothing waits for it."""

    __slots__ = ("_backend", "_due", "_exchange", "_heard", "_stall", "_started", "_timer")

    def __init__(
        self, exchange: Exchange, backend: Backend, stall: float, heard: Callable[[], float]
    ) -> None:
        self._exchange, self._backend, self._stall, self._heard = exchange, backend, stall, heard
        self._started = time.monotonic()

    async def wait(self, plain_generation: bool = False) -> None:
        """Returns when the exchange has ended well. If cancelled, it hangs up and watches what is left."""
        self._look_in(self._stall / 4)
        try:
            await self._exchange.done
        except asyncio.CancelledError:
            self._hang_up(plain_generation)
            raise
        self._stop()
        self._exchange.check()

    def _hang_up(self, plain_generation: bool) -> None:
        """Some builds miss a hang-up that comes before the first event, so they are told after it."""
        too_early = not (self._backend.capabilities.notices_early_hang_up or self._heard())
        self._exchange.hang_up(after_an_event=too_early)
        self._exchange.done.add_done_callback(lambda _: self._stop())
        if too_early and plain_generation:
            later = asyncio.create_task(self._hang_up_once_begun())
            self._exchange.done.add_done_callback(lambda _: later.cancel())

    async def _hang_up_once_begun(self) -> None:
        """No event will say that the task has left the queue, but an answer to a later question does."""
        await asyncio.sleep(self._started + NOTICE_SECONDS - time.monotonic())
        if not await self._backend.catch_up(self._stall):
            self._exchange.close_our_half()

    def _look_in(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _stop(self) -> None:
        self._backend.saw_event(self._heard())
        self._timer.cancel()
        del self._timer

    def _look(self) -> None:
        now, step = time.monotonic(), self._stall / 4
        if now - self._due > step:  # the gateway was suspended, so the silence says nothing
            self._started = now
        self._backend.saw_event(heard := self._heard())
        last = max(self._started, heard)
        if now - last >= step / 2:
            last = max(last, self._backend.last_worked(self._stall))
        if (left := last + self._stall - now) > 0:
            self._look_in(min(step, left))
        else:
            self._exchange.close(Stalled(f"no progress for {self._stall:g} s"))
