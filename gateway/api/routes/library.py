"""/admin/models, and the rules on who may change a node's library and what it may download."""

import asyncio
import fnmatch
import re
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from gateway.accounts.keys import StoredKey
from gateway.api.door.call import Call, Gate, Route
from gateway.config.fields import DIGEST, SCHEMES, scheme_of
from gateway.config.unlisted import default_name
from gateway.core.errors import Code, GatewayError, invalid
from gateway.dialects.fields import optional, required
from gateway.fleet.base import Fleet
from gateway.library.disk import free_space
from gateway.library.models.ollama_store import HOST, OllamaName, OllamaStore
from gateway.library.models.source import HubSource
from gateway.node.preview import preview
from gateway.node.variants import PoolWithVariants

# None of these names a program, a flag, a path or a host.
_SETTINGS = ("source", "mmproj", "kind", "context", "slots", "shared_kv", "speculate", "keep_alive")
_ALLOWED = ("name", "dry_run", *_SETTINGS, "overflow", "defaults", "overrides")
_ON_THE_HUB = re.compile(r"(?is)(?:https://)?(?:hf\.co|huggingface\.co)/(.*?)(?::latest|/tree/main/?|/)?")


def source_of(name: str) -> str:
    """The source behind a name that `ollama pull` takes, or that source itself. Never a path or a host."""
    if on_hub := _ON_THE_HUB.fullmatch(name):
        name = f"hf:{on_hub[1]}"
    scheme = scheme_of(name)
    scheme, rest = (scheme, name.partition(":")[2]) if scheme else ("ollama", name)
    is_file = scheme != "hf" and rest.lower().endswith(".gguf")
    if is_file or not re.fullmatch(SCHEMES[scheme][0], rest, re.ASCII):
        raise invalid(
            "name a model of Ollama's library, like qwen3:8b, or hf.co/OWNER/REPO[:QUANT]", "source"
        )
    if scheme == "hf":
        try:
            HubSource.parse(f"hf:{rest}")
        except GatewayError as error:
            raise invalid(error.message, "source") from None
    if scheme != "ollama":
        return f"{scheme}:{rest}"
    if (parsed := OllamaName.parse(rest)).host.lower() != HOST:
        raise invalid("only the config can name a model of another registry", "source")
    return f"ollama:{str(parsed._replace(host=HOST)).removesuffix(':latest')}"


def in_ollamas_store(name: str) -> bool:
    return bool(re.fullmatch(SCHEMES["ollama"][0], name)) and OllamaStore.usual().has(OllamaName.parse(name))


def pool_of(fleet: Fleet) -> PoolWithVariants:
    if not isinstance(fleet, PoolWithVariants):
        message = "a front keeps no models; send this to each node, with `cluster_secret` as the key"
        raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, message)
    return fleet


def _is_here(call: Call) -> bool:
    return call.settings.on_loopback and call.is_local


def _is_owner(call: Call) -> bool:
    """Whether the caller is the user of a gateway that has no keys and serves only this machine."""
    return not call.caller.keyed and _is_here(call)


def check_may_change(call: Call) -> None:
    """Without keys everyone is an admin, but a stranger may change the library only if the config says."""
    if not (call.caller.keyed or _is_owner(call) or call.settings.allow_pull):
        message = "from another machine or through a proxy, this needs an admin's key, or `allow_pull`"
        raise GatewayError(Code.FORBIDDEN, message)


def may_fetch(call: Call, source: str) -> bool:
    """Whether this admin may bring the source onto the disk, by a download or an upload."""
    patterns, given = call.settings.allow_pull, call.settings.model_fields_set
    if scheme_of(source) == "sha256" and (call.caller.keyed or _is_owner(call)):
        return True
    # With no config, there is nowhere to set `allow_pull`, and making a first key must not end downloads.
    are_made = all(isinstance(each, StoredKey) for each in call.settings.api_keys)
    is_unconfigured = are_made and call.settings.file is None
    if _is_here(call) and (is_unconfigured or not call.caller.keyed) and "allow_pull" not in given:
        return True
    names = [source, ":".join(source.split(":")[:2])]
    names += [source.split(":")[1]] if scheme_of(source) == "hf" else []
    return any(fnmatch.fnmatchcase(name.lower(), each.lower()) for name in names for each in patterns)


def check_may_fetch(call: Call, source: str) -> None:
    if not may_fetch(call, source):
        raise GatewayError(Code.FORBIDDEN, f"`allow_pull` in the config does not cover '{source}'")


@dataclass(frozen=True)
class LibraryRoutes:
    fleet: Fleet

    def routes(self) -> list[Route]:
        admin, path = partial(Route, gate=Gate.ADMIN), "/admin/models"
        return [
            # Not Gate.ADMIN, which is for work: a download's progress is polled.
            Route("GET", path, self._list, "What is configured or on disk, for an admin", gate=Gate.LOOK),
            admin("POST", path, self._add, "Add a model, or with `dry_run` say whether it would fit"),
            admin("DELETE", path + "/{name:.+}", self._remove, "Remove an added model, and free its files"),
        ]

    async def _list(self, call: Call) -> web.Response:
        if not call.caller.admin:
            raise GatewayError(Code.FORBIDDEN, "this needs a key with `admin: true`")
        library = pool_of(self.fleet).library
        rows = await asyncio.to_thread(library.listing)
        served = {each.name: each for each in self.fleet.status().models}
        for row in rows:
            model = None if row["error"] else served.get(row["name"])
            row |= {"progress": model.progress, "error": model.error} if model else {"progress": None}
        return call.json({"models": rows, "free": free_space(library.store.root)})

    async def _add(self, call: Call) -> web.Response:
        pool, body = pool_of(self.fleet), await call.read_json()
        check_may_change(call)
        for key in (key[:100] for key in body if key not in _ALLOWED):
            raise invalid(f"`{key}` cannot be set here; these can: {', '.join(_ALLOWED)}", key)
        required(body, "source", str)
        given = {key: optional(body, key, str) for key in ("source", "mmproj")}
        sources = {key: source_of(it) for key, it in given.items() if it is not None}
        for source in sources.values():
            check_may_fetch(call, source)
        record = {key: value for key, value in body.items() if key not in ("name", "dry_run")} | sources
        name = optional(body, "name", str) or default_name(sources["source"])
        settings, answer = pool.library.check(name, record), {"name": name, "source": sources["source"]}
        for key, source in sources.items():
            if re.fullmatch(DIGEST, source) and await pool.library.vet(source) != key:
                raise invalid(f"this upload cannot be a model's `{key}`", key)
        if optional(body, "dry_run", bool):
            answer |= await preview(pool.catalog, pool.library.store, name, settings.models[name])
            return call.json(answer)
        await pool.library.add(name, record)
        pool.fetch_later(name)
        return call.json({"status": "added"} | answer)

    async def _remove(self, call: Call) -> web.Response:
        library, name = pool_of(self.fleet).library, call.request.match_info["name"]
        check_may_change(call)
        return call.json({"status": "removed", "name": name, "freed": await library.remove(name)})
