"""`/usage`: tokens by key, model and day, and what is left of each budget."""

import asyncio
import time
from functools import partial

from aiohttp import web

from gateway.accounts import report
from gateway.accounts.access import Access
from gateway.accounts.ledger import Ledger
from gateway.accounts.store import Unavailable
from gateway.api.door.call import Call, Gate, Route
from gateway.api.door.visibility import FOR_ADMINS
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import name_key
from gateway.request.leasing import metering
from gateway.telemetry.observer import RUNNING

LOOKS, LOOK_SECONDS = 250, 0.02


def routes(ledger: Ledger, access: Access) -> list[Route]:
    summary = "Tokens by key, model and day, and budgets"
    return [Route("GET", "/usage", partial(_usage, ledger, access), summary, gate=Gate.LOOK)]


async def _usage(ledger: Ledger, access: Access, call: Call) -> web.Response:
    caller, query = call.caller, call.request.query
    if call.sender.relayed and "relayed" in query:
        return call.json({metering.FIELD: await _used_by_relayed(call)})
    try:
        since = report.first_day(query.get("since"), time.time())
    except ValueError as error:
        raise invalid(f"`since` is not valid; {error}", "since") from None
    if (form := query.get("format", "json").lower()) not in ("json", "csv"):
        raise invalid("`format` is `json` or `csv`", "format")
    key, model = query.get("key") or None, query.get("model")
    key = next((each.identity for each in access.callers if each.name == key), key)
    if not caller.admin:
        if key not in (None, caller.identity):
            raise GatewayError(Code.FORBIDDEN, "another key's usage needs a key with `admin: true`")
        key = caller.identity
    balances = {
        each.identity: ledger.balance(each.identity, budget)
        for each in access.callers
        if (budget := each.grant.limits.tokens) and key in (None, each.identity)
    }
    try:
        rows = await ledger.rows(since, key)
    except Unavailable as error:
        why = str(error) if caller.admin else FOR_ADMINS
        raise GatewayError(Code.USAGE_UNAVAILABLE, f"usage cannot be read: {why}") from None
    usage = report.listed(row for row in rows if not model or name_key(row.model) == name_key(model))
    if form == "csv":
        return web.Response(text=report.as_csv(usage), content_type="text/csv", headers=call.headers)
    budgets = [
        {"key": owner, "limit": each.limit, "used": each.used}
        | {"period": each.window.period, "resets_at": each.window.ends}
        for owner, each in balances.items()
    ]
    # Usage is kept under a key's identity, which need not be the name that it has everywhere else.
    names = {each.identity: each.name for each in access.callers if key in (None, each.identity)}
    return call.json({"usage": usage, "budgets": budgets, "names": names})


async def _used_by_relayed(call: Call) -> list[float]:
    """For a front that has hung up on a request, and now sends that request's headers again."""
    if (earlier := call.observation.kept_for_front(call.sender)) is None:
        return []
    for _ in range(LOOKS):
        if earlier.record.outcome != RUNNING and not earlier.counting:
            break
        await asyncio.sleep(LOOK_SECONDS)
    return [*earlier.record.total]
