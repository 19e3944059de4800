"""Notices a backend that has stopped making progress on a request."""

import asyncio
import time
from collections.abc import Callable

from gateway.upstream.backend import Backend
from gateway.upstream.http import Exchange, Stalled


class Watchdog:
    """`heard` gives the time of the last real event. A slow client plays no part: nothing waits for it."""

    __slots__ = ("_backend", "_exchange", "_heard", "_quiet_looks", "_stall", "_started", "_timer")

    def __init__(
        self, exchange: Exchange, backend: Backend, stall: float, heard: Callable[[], float]
    ) -> None:
        self._exchange, self._backend, self._stall, self._heard = exchange, backend, stall, heard
        self._started = time.monotonic()
        self._quiet_looks = 0

    async def wait(self) -> None:
        """Returns when the exchange has ended well."""
        self._timer = asyncio.get_running_loop().call_later(self._stall / 4, self._look)
        try:
            await self._exchange.done
        except asyncio.CancelledError:
            self._exchange.hang_up(self._stall)
            raise
        finally:
            self._timer.cancel()
            del self._timer
        self._exchange.check()

    def _look(self) -> None:
        now, step = time.monotonic(), self._stall / 4
        last = max(self._started, self._heard())
        if now - last >= step / 2:
            last = max(last, self._backend.last_worked(self._stall))
        self._quiet_looks = self._quiet_looks + 1 if now - last >= step / 2 else 0
        # One late look is not enough: it may be the gateway that was suspended.
        if now - last >= self._stall and self._quiet_looks > 1:
            self._exchange.close(Stalled(f"no progress for {self._stall:g} s"))
        else:
            left = last + self._stall - now
            self._timer = asyncio.get_running_loop().call_later(
                min(step, left) if left > 0 else step, self._look
            )
