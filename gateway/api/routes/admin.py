"""The routes under /admin: reload the config, load and unload a model, clear the cache, read logs."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.routes import listing
from gateway.api.routes.library import LibraryRoutes
from gateway.api.routes.nodes import ask_node
from gateway.backend.tasks import Tasks
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.sender import ANONYMOUS
from gateway.dialects.fields import required
from gateway.dialects.lookups import Tokenize
from gateway.fleet.base import Fleet
from gateway.pipeline import Pipeline

DEFAULT_LINES = 100
MOST_NODES = 16


@dataclass(frozen=True)
class AdminRoutes:
    fleet: Fleet
    pipeline: Pipeline
    reload: Callable[[], str | None]  # returns what is wrong with the config, if anything
    _loads: Tasks = field(default_factory=lambda: Tasks(Exception))  # /status shows one that failed

    def routes(self) -> list[Route]:
        post = partial(Route, "POST", gate=Gate.ADMIN)
        clear = "Remove the prompt cache's files: all, or those of a `model` or a `key`"
        logs = "The recent log of a model's running and failed backends, for an admin"
        return [
            post("/admin/reload", self._reload, "Read the configuration again"),
            post("/admin/load", self._load, "Load a model, and answer once it is up"),
            post("/admin/unload", self._unload, "Unload a model once it is idle"),
            post("/admin/clear-cache", self._clear, clear),
            *LibraryRoutes(self.fleet).routes(),
            # Not Gate.ADMIN, which is for work: a log is wanted during a drain too, and may be polled.
            Route("GET", "/admin/logs", self._logs, logs, gate=Gate.LOOK),
        ]

    async def _reload(self, call: Call) -> web.Response:
        if problem := self.reload():
            raise invalid(problem)
        refused = await self.fleet.settled()
        return call.json({"status": "reloaded"} | ({"refused": refused} if refused else {}))

    async def _unload(self, call: Call) -> web.Response:
        name = required(await call.read_json(), "model", str)
        model = await listing.look_up(self.fleet, call, name)
        await self.fleet.unload(model.name)
        return call.json({"status": "unloaded", "model": model.name})

    async def _load(self, call: Call) -> web.Response:
        model = await listing.look_up(self.fleet, call, required(await call.read_json(), "model", str))
        call.observation.resolved(model.name)
        # A question that takes no slot, and not a bare lease: on a front it has to reach a node.
        question = call.request_for(Tokenize(), {"model": model.name, "content": ""})
        # In a task of its own, since a download can outlast the caller, or a proxy's patience.
        load = self._loads.spawn(self.pipeline.run(replace(question, observation=call.observation.aside())))
        await asyncio.wait([load])
        load.result()
        return call.json({"status": "loaded", "model": model.name})

    async def _clear(self, call: Call) -> web.Response:
        body = await call.read_json() if call.request.body_exists else {}
        for name, value in body.items():
            if name not in ("model", "key") or not (value and isinstance(value, str)):
                raise invalid(
                    "give a `model` or a `key` by name, or no field to clear everything", name[:100]
                )
        key, known = body.get("key"), {each.name: each.identity for each in call.settings.api_keys}
        filings = {key, key and known.get(key, key)}  # a key without a name is filed under its fingerprint
        found = sum([await self.fleet.clear_cache(body.get("model"), each) for each in filings])
        # A key that was removed is known by its states. A front's keys are for the front to know.
        if not (found or key in (None, ANONYMOUS, *known) or call.caller.front):
            raise invalid("there is no key of this name, and nothing was saved under it", "key")
        return call.json({"status": "cleared", "conversations": found})

    async def _logs(self, call: Call) -> web.Response:
        if not call.caller.admin:
            raise GatewayError(Code.FORBIDDEN, "this needs a key with `admin: true`")
        if not (name := call.request.query.get("model")):
            raise invalid("`model` is required", "model")
        model = await listing.look_up(self.fleet, call, name)
        lines, own = call.whole_number("lines", DEFAULT_LINES), self.fleet.logs(model.name)
        logs = [asdict(replace(each, lines=each.lines[-lines:] if lines else [])) for each in own]
        urls = [
            node.url
            for node in self.fleet.status().nodes
            if any(replica.id.startswith(f"{node.url}/") for replica in model.replicas)
        ][:MOST_NODES]
        asking = (ask_node(call.settings, url, "/admin/logs", model=model.name, lines=lines) for url in urls)
        for url, answer in zip(urls, await asyncio.gather(*asking), strict=True):
            logs += [each | {"replica": f"{url}/{each['replica']}"} for each in answer.get("logs", ())]
        return call.json({"model": model.name, "logs": logs})
