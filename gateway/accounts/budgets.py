"""Holds the requests of a key to its budget, also when they come all at once.

Each reserves the most that it may use. One that finds the rest of the budget reserved waits, until it is
known whether that was used. So only the last request to begin can overrun a budget.
"""

import asyncio
import math
import time
from contextvars import ContextVar

from gateway.accounts.ledger import Balance, Ledger
from gateway.accounts.sharing import wait_for
from gateway.config.units import Budget
from gateway.core.errors import Code, GatewayError

LONGEST_RETRY = 60  # the SDKs ignore a longer Retry-After, and try again at once
LOOK_SECONDS = 0.25  # between looks at what other fronts hold, and at the calendar
SMALL_PART = 256  # a request for less than one such part of what is left is not told to other fronts


class TokenReservation:
    """One request's reservation of its key's tokens. It writes what is left into the response's `headers`."""

    def __init__(self, ledger: Ledger, key: str, budget: Budget, headers: dict[str, str]) -> None:
        self._ledger, self._key, self._budget, self._headers = ledger, key, budget, headers
        self._held: tuple[Balance, int] | None = None
        self._ended: asyncio.Event | None = None  # frees what it has reserved among the fronts

    async def check(self) -> Balance:
        """Raises `budget_exceeded`."""
        ledger, budget, headers = self._ledger, self._budget, self._headers
        balance = ledger.balance(self._key, budget)
        if ledger.is_doubtful(balance):
            await ledger.settle()
        left, wait = balance.left, max(math.ceil(balance.window.ends - time.time()), 1)
        headers["X-RateLimit-Limit-Tokens"] = str(budget.tokens)
        headers["X-RateLimit-Remaining-Tokens"] = str(left)
        headers["X-RateLimit-Reset-Tokens"] = f"{wait}s"
        if left:
            return balance
        if wait > LONGEST_RETRY:
            headers["X-Should-Retry"] = "false"
        renewal = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(balance.window.ends))
        message = f"this key has used its {budget.tokens} tokens of this {budget.period}"
        raise GatewayError(Code.BUDGET_EXCEEDED, f"{message}; more come at {renewal}", retry_after=wait)

    async def reserve(self, tokens: int, patience: float) -> None:
        """`release` must follow, whatever this raises."""
        balance = self._ledger.balance(self._key, self._budget)
        try:
            async with asyncio.timeout(patience), balance.line:
                while not await self._take(balance, tokens):
                    balance.freed.clear()
                    await wait_for(balance.freed, LOOK_SECONDS)
                    await self.check()
        except TimeoutError:
            message = "this key's running requests may use the rest of its budget; lower their `max_tokens`"
            raise GatewayError(Code.RATE_LIMITED, message, retry_after=5) from None

    def release(self) -> None:
        if self._held:
            (balance, tokens), self._held = self._held, None
            balance.reserved -= tokens
            balance.freed.set()
        if self._ended:
            self._ledger.once_settled(self._ended)
            self._ended = None

    async def _take(self, balance: Balance, tokens: int) -> bool:
        if not balance.left:
            await self.check()
        if balance.reserved >= balance.left:
            return False
        if self._ledger.shared and tokens * SMALL_PART > balance.left:
            ended = self._ended = asyncio.Event()
            meter = self._key, balance.window
            if not await self._ledger.sharing.take_seat(self._key, balance.limit, ended, tokens, meter):
                ended.set()
                return False
        balance.reserved += tokens
        self._held = balance, tokens
        return True


# Of the request that is being served.
RESERVATION: ContextVar[TokenReservation | None] = ContextVar("reservation", default=None)
