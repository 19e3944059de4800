"""The routes of Ollama's that change a node's library: pull, create, blobs, copy and delete."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from gateway.api.door.call import Call
from gateway.api.ollama.models import model_name
from gateway.api.routes.library import (
    check_may_change,
    check_may_fetch,
    in_ollamas_store,
    may_fetch,
    pool_of,
    source_of,
)
from gateway.config.fields import DIGEST, scheme_of
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import OnProgress, Progress, name_key
from gateway.core.types import Json
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.ollama import listings, requests
from gateway.dialects.ollama.replies import line
from gateway.fleet.base import Fleet, not_found
from gateway.library.models.modelfile import settings_of
from gateway.library.models.ollama import is_copy_of
from gateway.node.library import Library
from gateway.node.variants import PoolWithVariants

_PIECE = 2**20
_PRESETS = ("defaults", "overrides")
_NOT_COPIED = {"aliases", "preload", "pinned", "keep_alive", "fallback", "spill_after"}
_REFUSED = {
    "adapters": "name the adapter's GGUF after `--lora` in a model's `args` in the config",
    "quantize": "upload a GGUF that is quantized already",
    "quantization": "upload a GGUF that is quantized already",
    "remote_host": "only the config can name another host, under `urls`",
    "modelfile": "send `from` or `files`, as Ollama's clients have since 0.5.5",
}


@dataclass(frozen=True)
class ChangeRoutes:
    fleet: Fleet

    async def pull(self, call: Call) -> web.StreamResponse:
        request = await call.read_json()

        async def work(report: OnProgress) -> None:
            name = model_name(request)
            if isinstance(self.fleet, PoolWithVariants):
                await self._obtain(call, name, report)
            await self.fleet.pull(name, report)

        return await _with_progress(call, request, work)

    async def create(self, call: Call) -> web.StreamResponse:
        library, request = self._library(call), await call.read_json()
        name = model_name(request).removesuffix(":latest")
        for key in filter(request.get, _REFUSED):
            raise invalid(f"`{key}` is not supported; {_REFUSED[key]}", key)
        system, template = (optional(request, key, str) or "" for key in ("system", "template"))
        parameters = optional(request, "parameters", dict) or {}
        given, ignored = settings_of(system, objects(request, "messages"), parameters)
        ignored += [key.upper() for key in ("template", "renderer", "parser") if request.get(key)]
        library.check(name, given | {"source": "unknown"}, replace=True)  # before anything is downloaded

        async def work(report: OnProgress) -> None:
            if files := optional(request, "files", dict):
                record = await _uploaded(call, library, files, template)
            else:
                if not self.fleet.names().exact(origin := required(request, "from", str)):
                    await self._obtain(call, origin, report)
                record = dict(await self._copy_of(origin, report))
            own = {"defaults": record.get("defaults", {}) | given["defaults"]}
            if "base" in record and "context" in given:  # a variant has the processes of its base
                ignored.append("num_ctx")
            record |= own if "base" in record else given | own
            await library.add(name, record, replace=True, pin=True)
            if ignored:
                _remark(report, f"ignored, as the gateway or the GGUF decides: {', '.join(ignored)}")

        return await _with_progress(call, request, work)

    async def copy(self, call: Call) -> web.Response:
        library, request = self._library(call), await call.read_json()
        source, destination = (required(request, key, str) for key in ("source", "destination"))
        record = await self._copy_of(source, lambda progress: None)
        await library.add(destination.removesuffix(":latest"), record, replace=True, pin=True)
        return web.Response(headers=call.headers)

    async def delete(self, call: Call) -> web.Response:
        await self._library(call).remove(model_name(await call.read_json()))
        return web.Response(headers=call.headers)

    async def has_blob(self, call: Call) -> web.Response:
        found = self._library(call).store.cached(_digest(call.request.match_info["digest"]))
        return web.Response(status=200 if found else 404, headers=call.headers)

    async def upload(self, call: Call) -> web.Response:
        library, digest = self._library(call), _digest(call.request.match_info["digest"])
        check_may_fetch(call, digest)
        await library.store.receive(digest, _chunks(call), call.request.content_length or 0)
        return web.Response(status=201, headers=call.headers)

    def _library(self, call: Call) -> Library:
        library = pool_of(self.fleet).library
        check_may_change(call)
        return library

    async def _obtain(self, call: Call, name: str, report: OnProgress) -> None:
        """Downloads and adds a model that is not on offer, or brings a pulled one up to date."""
        library, names = pool_of(self.fleet).library, self.fleet.names()
        found = names.exact(name) if "/" in name else names.find(name)
        source = (found and library.offered.models[found].source) or ""
        # A copy that was put back under its original's name is pulled anew.
        if found and not (library.record_of(name) and is_copy_of(source, name)):
            if name_key(source) == name_key(f"ollama:{found}") and may_fetch(call, source):
                await library.download(source, report)
            elif scheme_of(source) in ("ollama", "hf") and library.store.cached(source):
                _remark(report, f"kept as it is, with no check for a newer {source}")
            return
        source = source_of(name)
        if call.caller.front and source.startswith("ollama:") and not may_fetch(call, source):
            raise not_found(name, library.offered.models)  # another node may have it in its config
        check_may_fetch(call, source)
        # What Ollama has is taken as it is. It may be private, and `ollama run` pulls without being asked.
        name, is_here = name.removesuffix(":latest"), in_ollamas_store(name)
        source = f"ollama:{name}" if is_here else source
        library.check(name, {"source": source}, replace=True)
        await library.download(source, report, newest=not is_here)
        await library.add(name, {"source": source}, replace=True)

    async def _copy_of(self, name: str, report: OnProgress) -> Json:
        """The record of a model like this one. That of one in the config is its variant, unless Ollama's."""
        library, found = pool_of(self.fleet).library, self.fleet.names().find(name)
        if found is None:
            raise not_found(name, library.offered.models)
        model, base = (library.offered.models[each].own for each in (found, library.offered.base_of(found)))
        record = library.record_of(found)
        if scheme_of(base.source or "") != "ollama":
            return record or (
                model.model_dump(include={"base", *_PRESETS}) if model.base else {"base": found}
            )
        if not library.store.cached(base.source or ""):
            await self.fleet.pull(found, report)
        presets = {key: getattr(base, key) | getattr(model, key) for key in _PRESETS}
        return (
            record
            or base.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=_NOT_COPIED) | presets
        )


def _remark(report: OnProgress, text: str) -> None:
    report(Progress(text, 0, 0, ""))


async def _uploaded(call: Call, library: Library, files: Json, template: str) -> Json:
    """The record of a model that is made of uploads. The names of the files play no part."""
    record: Json = {}
    for digest in map(_digest, files.values()):
        check_may_fetch(call, digest)
        if record.setdefault(await library.vet(digest, template), digest) != digest:
            raise invalid("give one GGUF of a model, and at most one of a projector", "files")
    if "source" not in record:
        raise invalid("this is only a projector; give its model's GGUF too", "files")
    return record


async def _with_progress(
    call: Call, request: Json, work: Callable[[OnProgress], Awaitable[None]]
) -> web.StreamResponse:
    success = line({"status": "success"})
    if not requests.streams(request):
        await work(lambda progress: None)
        return call.json(success)
    stream = call.open_stream()
    await work(lambda progress: stream.send(line(listings.step(progress))))
    stream.send(success)
    return await stream.finish()


def _digest(given: object) -> str:
    if not (isinstance(given, str) and re.fullmatch(DIGEST, digest := given.lower().replace("-", ":", 1))):
        raise invalid("a digest is `sha256:` and 64 hex digits", "digest")
    return digest


async def _chunks(call: Call) -> AsyncIterator[bytes]:
    """The body, which may be far larger than `limits.body`."""
    try:
        while not call.request.content.at_eof():
            async with asyncio.timeout(call.settings.timeouts.client):
                chunk = await call.request.content.read(_PIECE)
            yield chunk
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        raise GatewayError(Code.INVALID_REQUEST, "the upload broke off; send it again") from None
