"""`llama-gateway keys`: through the running gateway if it lets us in, or else in its `state` directly."""

import argparse
import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from urllib.parse import quote

from gateway.accounts import keys
from gateway.accounts.key_store import SPREAD_SECONDS, KeyStore
from gateway.cli.remote import KEY_VARIABLE, NoGateway, Refused, Remote
from gateway.cli.tables import indented_json, table
from gateway.config.keys import KeyLimits
from gateway.config.load import ConfigError
from gateway.config.settings import Settings
from gateway.core.edits import without_nulls
from gateway.core.types import Json

_TERMS = {
    "models": ("A,B", "the models that it may use (default: all)"),
    "concurrent": ("N", "requests in flight"),
    "rate": ("120/m", "requests in a time"),
    "tokens": ("500k/day", "a budget"),
    "priority": ("low|normal|high", "its place in a queue"),
    "expires": ("2030-01-31", "its last day, or a time"),
}


def add_arguments(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    """`command` adds an action of `keys`."""
    add = command("add", "Make a key, and print its secret. A first key with no options is an admin's.")
    add.add_argument(
        "--admin", dest="key_admin", action="store_const", const=True, help="may manage keys and models"
    )
    for name, (example, text) in _TERMS.items():
        add.add_argument(f"--{name}", dest=f"key_{name}", metavar=example, help=text)
    listing = command("list", "Show the keys, without their secrets.")
    listing.add_argument("--json", action="store_true", help="print JSON")
    remove = command("remove", "Revoke a key that `keys add` or the console made.")
    for each in (add, remove):
        each.add_argument("name", metavar="NAME")
    for each in (add, listing, remove):
        each.add_argument("--url", help="another gateway than the config's")


async def guarding(settings: Settings) -> Settings:
    """The settings with the made keys, if the config alone would leave the gateway open."""
    if settings.is_guarded or settings.on_loopback:
        return settings
    async with aclosing(KeyStore(settings.state)) as store:
        await store.start()
        return store.joined(settings)


async def run(settings: Settings, args: argparse.Namespace) -> int:
    remote = Remote.of(settings, args.url)
    try:
        answer = await remote.ask("/admin/keys")
        if answer["why_not"] and not args.url:
            raise ConfigError(answer["why_not"])
    except ConfigError as error:
        if args.url or (isinstance(error, Refused) and os.environ.get(KEY_VARIABLE)):
            raise
        await _in_state(settings, args, None if isinstance(error, NoGateway) else remote)
        return 0
    listed = answer["keys"]
    if args.action == "add":
        wanted = _wanted(args, first=not listed)
        _show_secret(wanted, (await remote.ask("/admin/keys", wanted))["key"])
    elif args.action == "remove":
        await remote.ask(f"/admin/keys/{quote(args.name, safe='')}", method="DELETE")
    else:
        _show(listed, args.json)
        if answer["loss"]:
            raise ConfigError(answer["loss"])
    return 0


async def _in_state(settings: Settings, args: argparse.Namespace, running: Remote | None) -> None:
    async with aclosing(KeyStore(settings.state)) as store:
        print(f"Using {store.name}", file=sys.stderr)
        await store.start()
        present = store.joined(settings).api_keys
        if args.action == "list":
            if store.joined(settings).keys_unreadable:
                raise ConfigError(store.problem or store.loss)
            _show(list(map(keys.describe, present)), args.json)
        elif args.action == "remove":
            await store.change(lambda stored: keys.without_key(stored, args.name, settings))
            if not keys.has_admin(store.keys, settings):
                print("No admin's key is left; `keys add NAME --admin` makes one.", file=sys.stderr)
            await asyncio.sleep(SPREAD_SECONDS if running else 0)
        else:
            key, secret = keys.make(wanted := _wanted(args, first=not present))
            await store.change(lambda stored: keys.with_key(stored, key, settings))
            if running and not await _comes_to_know(replace(running, key=secret), key.name):
                await store.take_back(key)
                raise ConfigError(
                    f"{running.url} keeps its keys elsewhere; pass its --config, or an admin's {KEY_VARIABLE}"
                )
            _show_secret(wanted, secret)


async def _comes_to_know(running: Remote, name: str) -> bool:
    for _ in range(4):
        await asyncio.sleep(SPREAD_SECONDS)
        with suppress(ConfigError):
            if (await running.ask("/status?events=0"))["caller"]["name"] == name:
                return True
    return False


def _wanted(args: argparse.Namespace, first: bool) -> Json:
    given = without_nulls({name: getattr(args, f"key_{name}") for name in (*_TERMS, "admin")})
    if first and not given.setdefault("admin", not given):
        raise ConfigError("the first key must be an admin's; pass --admin, or make that key first")
    if "models" in given:
        given["models"] = given["models"].replace(",", " ").split()
    limits = {name: given.pop(name) for name in KeyLimits.model_fields if name in given}
    return given | {"name": args.name, "limits": limits}


def _show_secret(wanted: Json, secret: str) -> None:
    kind = "an admin's key" if wanted.get("admin") else "a key"
    print(f"`{wanted['name']}` is {kind}. Its secret is shown only this once:", file=sys.stderr)
    print(secret)


def _show(listed: list[Json], as_json: bool) -> None:
    def row(key: Json) -> tuple[object, ...]:
        models = "all" if key["models"] is None else ",".join(key["models"])
        limits = " ".join(f"{name}={value}" for name, value in key["limits"].items() if value)
        ends = "expired" if key["expired"] else (key["expires"] or "")[:10]
        admin = "yes" if key["admin"] else ""
        return key["name"], key["source"], admin, models, limits, key["priority"], ends

    heads = ("NAME", "SOURCE", "ADMIN", "MODELS", "LIMITS", "PRIORITY", "EXPIRES")
    print(indented_json({"keys": listed}) if as_json else table(heads, [*map(row, listed)]) or "No keys.")
