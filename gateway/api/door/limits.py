"""Holds a request to its key's limits, and says in OpenAI's headers what is left of them."""

import math

from gateway.accounts.access import Caller
from gateway.accounts.budgets import RESERVATION, TokenReservation
from gateway.accounts.ledger import Ledger
from gateway.config.units import Budget, Rate
from gateway.core.errors import Code, GatewayError

_PARTS = ("Limit", "Remaining", "Reset")
HEADERS = [f"X-RateLimit-{part}-{unit}" for unit in ("Tokens", "Requests") for part in _PARTS]


async def hold_to_budget(ledger: Ledger, caller: Caller, budget: Budget, headers: dict[str, str]) -> None:
    """The pipeline reserves tokens with the claim, once it knows how many the request may use."""
    RESERVATION.set(claim := TokenReservation(ledger, caller.identity, budget, headers))
    await claim.check()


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
