"""Holds a request to its key's limits, and says in OpenAI's headers what is left of them."""

import asyncio
import math
import time

from gateway.api.access import Caller, too_many_in_flight
from gateway.config.units import Budget, Rate
from gateway.core.errors import Code, GatewayError
from gateway.ledger.ledger import Ledger

HEADERS = [
    f"X-RateLimit-{part}-{unit}"
    for unit in ("Tokens", "Requests")
    for part in ("Limit", "Remaining", "Reset")
]
LONGEST_RETRY = 60  # the SDKs ignore a longer Retry-After, and try again at once


async def hold_to_budget(ledger: Ledger, caller: Caller, budget: Budget, headers: dict[str, str]) -> None:
    """A request that begins within the budget may finish, since its size is not known before."""
    allowance = ledger.allowance(caller.identity, budget)
    if ledger.is_doubtful(allowance):
        await ledger.settle()
    left, wait = allowance.left, max(math.ceil(allowance.window.ends - time.time()), 1)
    headers["X-RateLimit-Limit-Tokens"] = str(budget.tokens)
    headers["X-RateLimit-Remaining-Tokens"] = str(left)
    headers["X-RateLimit-Reset-Tokens"] = f"{wait}s"
    if not left:
        if wait > LONGEST_RETRY:
            headers["X-Should-Retry"] = "false"
        renewal = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(allowance.window.ends))
        message = (
            f"this key has used its {budget.tokens} tokens of this {budget.period}; more come at {renewal}"
        )
        raise GatewayError(Code.BUDGET_EXCEEDED, message, retry_after=wait)


async def hold_to_shared_concurrency(ledger: Ledger, caller: Caller, most: int, ended: asyncio.Event) -> None:
    if not await ledger.sharing.take_seat(caller.identity, most, ended):
        raise too_many_in_flight(most)


async def hold_to_rate(ledger: Ledger, caller: Caller, rate: Rate, headers: dict[str, str]) -> None:
    bucket = caller.tally.bucket
    assert bucket is not None
    wait = await ledger.sharing.take_request(caller.identity, bucket)
    headers["X-RateLimit-Limit-Requests"] = str(rate.requests)
    headers["X-RateLimit-Remaining-Requests"] = str(max(int(bucket.size - bucket.spent), 0))
    headers["X-RateLimit-Reset-Requests"] = f"{math.ceil(bucket.spent / bucket.per_second)}s"
    if wait:
        message = f"this key may send {rate.requests} requests in {rate.seconds:g} s"
        raise GatewayError(Code.RATE_LIMITED, message, retry_after=math.ceil(wait))
