"""`llama-gateway models` and `rm`. They ask the running gateway, or without one go to the disk."""

import time
from contextlib import suppress
from urllib.parse import quote

from gateway.cli.remote import NoGateway, Remote
from gateway.cli.tables import indented_json, printable, table
from gateway.config.settings import Settings
from gateway.config.units import format_size
from gateway.core.types import Json
from gateway.library.store import Store
from gateway.node.library import Library


def with_added(settings: Settings) -> Settings:
    return Library(Store(), settings).offered


async def show(settings: Settings, url: str | None, as_json: bool) -> int:
    if (models := await _listed(settings, url)) is None:
        models = Library(Store(), settings).listing()
    rows = table(("MODEL", "FROM", "SOURCE", "SIZE", "LAST USED"), [*map(_row, models)]) or "No models."
    faults = [printable(f"{each['name']}: {each['error']}") for each in models if each["error"]]
    print(indented_json({"models": models}) if as_json else "\n".join([rows, *faults]))
    return 0


async def remove(settings: Settings, url: str | None, name: str) -> int:
    if await _listed(settings, url) is None:
        freed = await Library(Store(), settings).remove(name)
    else:
        path = f"/admin/models/{quote(name, safe='')}"
        freed = (await Remote.of(settings, url).ask(path, seconds=None, method="DELETE"))["freed"]
    print(f"Removed {printable(name)}, and freed {format_size(freed)}.")
    return 0


async def _listed(settings: Settings, url: str | None) -> list[Json] | None:
    """The running gateway's models. None if there is no gateway, and none was named."""
    with suppress(*(() if url else [NoGateway])):
        return list((await Remote.of(settings, url).ask("/admin/models"))["models"])
    return None


def _row(model: Json) -> tuple[object, ...]:
    used = model["last_used"] and time.strftime("%Y-%m-%d %H:%M", time.localtime(model["last_used"]))
    source = None if model["source"] == model["name"] else model["source"]
    size = format_size(model["bytes"]) if model["bytes"] else None
    return model["name"], model["origin"], source, size, used
