"""`llama-gateway usage`: tokens by key, model and day."""

import os
import sys
import time
from urllib.parse import urlencode

from gateway.accounts import report
from gateway.accounts.ledger import usage_store
from gateway.accounts.sqlite import SqliteStore
from gateway.accounts.store import COUNTS, Unavailable
from gateway.cli.remote import KEY_VARIABLE, NoGateway, Remote
from gateway.cli.tables import indented_json, table
from gateway.config.load import ConfigError
from gateway.config.settings import Settings
from gateway.core.types import Json


async def show(settings: Settings, url: str | None, since: str | None, form: str | None) -> int:
    try:
        day = report.first_day(since, time.time())
    except ValueError as error:
        raise ConfigError(f"--since: {error}") from None
    answer = await _read(settings, url, day)
    if form == "csv":
        print(report.as_csv(answer["usage"]), end="")
    else:
        print(indented_json(answer) if form else render(answer))
    return 0


async def _read(settings: Settings, url: str | None, day: str) -> Json:
    """With a key from the config that is no admin's, the gateway would show one key's usage as the whole."""
    keys, chosen = settings.api_keys, url or os.environ.get(KEY_VARIABLE)
    no_admin = (keys or settings.anonymous) and not any(key.admin and not key.expired for key in keys)
    if no_admin and not chosen and (stored := await _stored(settings, day, "The config has no admin's key")):
        return stored
    try:
        return await Remote.of(settings, url).ask(f"/usage?{urlencode({'since': day})}", seconds=60)
    except NoGateway:
        if url or not (stored := await _stored(settings, day, "No gateway answers")):
            raise
        return stored


async def _stored(settings: Settings, day: str, why: str) -> Json:
    """Empty if there is no state here."""
    store = usage_store(settings.state)
    if store is None or (isinstance(store, SqliteStore) and not store.exists):
        return {}
    print(f"{why}, so this is read from {store.name}", file=sys.stderr)
    try:
        return {"usage": report.listed(await store.rows(day, None))}
    except Unavailable as error:
        raise ConfigError(f"{store.name}: {error}") from None
    finally:
        await store.close()


def render(answer: Json) -> str:
    usage = answer["usage"]
    rows = [(each["day"], each["key"], each["model"], *(each[name] for name in COUNTS)) for each in usage]
    total = ("total", " ", " ", *(sum(each[name] for each in usage) for name in COUNTS))
    budgets = [
        (each["key"], each["used"], f"{each['limit']}/{each['period']}", _when(each["resets_at"]))
        for each in answer.get("budgets", ())
    ]
    heads = ("DAY", "KEY", "MODEL", "REQUESTS", "PROMPT", "CACHED", "GENERATED")
    parts = table(heads, [*rows, total]), table(("KEY", "USED", "BUDGET", "RESETS"), budgets)
    return "\n\n".join(filter(None, parts))


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))
