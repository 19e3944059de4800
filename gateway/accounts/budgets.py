"""Holds the requests of a key to its budget, also when they come all at once.

Each reserves the most that it may use. One that finds the rest of the budget reserved waits, until it is
known whether that was used. So only the last request to begin can overrun a budget.
"""

import asyncio
import math
import time
from contextvars import ContextVar

from gateway.accounts.ledger import Allowance, Ledger
from gateway.accounts.sharing import wait_for
from gateway.config.units import Budget
from gateway.core.errors import Code, GatewayError

LONGEST_RETRY = 60  # the SDKs ignore a longer Retry-After, and try again at once
LOOK_SECONDS = 0.25  # between looks at what other fronts hold, and at the calendar
SMALL_PART = 256  # a request for less than one such part of what is left is not told to other fronts


class Claim:
    """One request's part of its key's budget. It writes what is left into the response's `headers`."""

    def __init__(self, ledger: Ledger, key: str, budget: Budget, headers: dict[str, str]) -> None:
        self._ledger, self._key, self._budget, self._headers = ledger, key, budget, headers
        self._held: tuple[Allowance, int] | None = None
        self._ended: asyncio.Event | None = None  # frees what it has reserved among the fronts

    async def check(self) -> Allowance:
        """Raises `budget_exceeded`."""
        ledger, budget, headers = self._ledger, self._budget, self._headers
        allowance = ledger.allowance(self._key, budget)
        if ledger.is_doubtful(allowance):
            await ledger.settle()
        left, wait = allowance.left, max(math.ceil(allowance.window.ends - time.time()), 1)
        headers["X-RateLimit-Limit-Tokens"] = str(budget.tokens)
        headers["X-RateLimit-Remaining-Tokens"] = str(left)
        headers["X-RateLimit-Reset-Tokens"] = f"{wait}s"
        if left:
            return allowance
        if wait > LONGEST_RETRY:
            headers["X-Should-Retry"] = "false"
        renewal = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(allowance.window.ends))
        message = (
            f"this key has used its {budget.tokens} tokens of this {budget.period}; more come at {renewal}"
        )
        raise GatewayError(Code.BUDGET_EXCEEDED, message, retry_after=wait)

    async def reserve(self, tokens: int, patience: float) -> None:
        """`release` must follow, whatever this raises."""
        allowance = self._ledger.allowance(self._key, self._budget)
        try:
            async with asyncio.timeout(patience), allowance.line:
                while not await self._take(allowance, tokens):
                    allowance.freed.clear()
                    await wait_for(allowance.freed, LOOK_SECONDS)
                    await self.check()
        except TimeoutError:
            message = "this key's running requests may use the rest of its budget; lower their `max_tokens`"
            raise GatewayError(Code.RATE_LIMITED, message, retry_after=5) from None

    def release(self) -> None:
        if self._held:
            (allowance, tokens), self._held = self._held, None
            allowance.reserved -= tokens
            allowance.freed.set()
        if self._ended:
            self._ledger.once_settled(self._ended)
            self._ended = None

    async def _take(self, allowance: Allowance, tokens: int) -> bool:
        if not allowance.left:
            await self.check()
        if allowance.reserved >= allowance.left:
            return False
        if self._ledger.shared and tokens * SMALL_PART > allowance.left:
            ended = self._ended = asyncio.Event()
            meter = self._key, allowance.window
            if not await self._ledger.sharing.take_seat(self._key, allowance.limit, ended, tokens, meter):
                ended.set()
                return False
        allowance.reserved += tokens
        self._held = allowance, tokens
        return True


CLAIM: ContextVar[Claim | None] = ContextVar("claim", default=None)  # of the request that is being served
