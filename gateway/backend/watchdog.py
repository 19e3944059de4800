"""Notices a backend that has stopped making progress on a request."""

import asyncio
import time
from collections.abc import Callable

from gateway.backend.backend import Backend
from gateway.backend.http import Exchange, Stalled
from gateway.backend.pace import Work


class Watchdog:
    """Closes an exchange whose backend is silent for `stall`, and for longer than its work explains.

    `heard` gives the time of the last real event, and `work` what is left to do, by default a call on a slot.
    """

    __slots__ = ("_backend", "_due", "_exchange", "_heard", "_stall", "_started", "_timer", "_work")

    def __init__(
        self,
        exchange: Exchange,
        backend: Backend,
        stall: float,
        heard: Callable[[], float],
        work: Callable[[], Work] = lambda: Work(copies=True),
    ) -> None:
        self._exchange, self._backend, self._stall, self._heard = exchange, backend, stall, heard
        self._work, self._started = work, time.monotonic()

    async def wait(self) -> None:
        """Returns when the exchange has ended well. If cancelled, it hangs up and watches what is left."""
        self._backend.silence.in_hand[self._left] = self._started
        self._look_in(self._stall / 4)
        try:
            await self._exchange.done
        except asyncio.CancelledError:
            self._exchange.hang_up()
            self._exchange.done.add_done_callback(lambda _: self._stop(finished=False))
            raise
        self._stop(finished=True)
        self._exchange.check()

    def _left(self) -> Work:
        return self._work()

    def _look_in(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _stop(self, finished: bool) -> None:
        self._backend.silence.release(self._left, finished)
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
