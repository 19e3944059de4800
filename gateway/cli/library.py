"""`llama-gateway models` and `rm`. They ask the running gateway, or without one go to the disk."""

import time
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
    try:
        models = (await Remote.of(settings, url).ask("/admin/models"))["models"]
    except NoGateway:
        if url:
            raise
        models = Library(Store(), settings).listing()
    heads = "MODEL", "FROM", "SOURCE", "SIZE", "LAST USED"
    print(
        indented_json({"models": models}) if as_json else table(heads, [*map(_row, models)]) or "No models."
    )
    for model in () if as_json else filter(lambda each: each["error"], models):
        print(printable(f"{model['name']}: {model['error']}"))
    return 0


async def remove(settings: Settings, url: str | None, name: str) -> int:
    remote = Remote.of(settings, url)
    try:
        await remote.ask("/admin/models")
    except NoGateway:
        if url:
            raise
        freed = await Library(Store(), settings).remove(name)
    else:
        path = f"/admin/models/{quote(name, safe='')}"
        freed = (await remote.ask(path, seconds=None, method="DELETE"))["freed"]
    print(f"Removed {printable(name)}, and freed {format_size(freed)}.")
    return 0


def _row(model: Json) -> tuple[object, ...]:
    used = model["last_used"] and time.strftime("%Y-%m-%d %H:%M", time.localtime(model["last_used"]))
    source = None if model["source"] == model["name"] else model["source"]
    return (
        model["name"],
        model["origin"],
        source,
        format_size(model["bytes"]) if model["bytes"] else None,
        used,
    )
