"""`/admin/load`: fetches and loads a model before anyone asks it anything."""

import asyncio
from dataclasses import replace

from aiohttp import web

from gateway.api.door.call import Call, Gate, Route
from gateway.api.routes import listing
from gateway.dialects.fields import required
from gateway.dialects.lookups import Tokenize
from gateway.fleet.base import Fleet
from gateway.pipeline import Pipeline


class Loading:
    def __init__(self, fleet: Fleet, pipeline: Pipeline) -> None:
        self._fleet, self._pipeline = fleet, pipeline
        self._loads: set[asyncio.Task[bytes]] = set()

    def routes(self) -> list[Route]:
        summary = "Load a model, and answer once it is up"
        return [Route("POST", "/admin/load", self._load, summary, gate=Gate.ADMIN)]

    async def _load(self, call: Call) -> web.Response:
        model = await listing.look_up(self._fleet, call, required(await call.read_json(), "model", str))
        call.observation.resolved(model.name)
        # A question that takes no slot, and not a bare lease: on a front it has to reach a node.
        question = call.request_for(Tokenize(), {"model": model.name, "content": ""})
        # In a task of its own, since a download can outlast the caller, or a proxy's patience.
        load = asyncio.create_task(
            self._pipeline.run(replace(question, observation=call.observation.aside()))
        )
        self._loads.add(load)
        load.add_done_callback(self._forget)
        await asyncio.wait([load])
        load.result()
        return call.json({"status": "loaded", "model": model.name})

    def _forget(self, load: asyncio.Task[bytes]) -> None:
        self._loads.discard(load)
        if not load.cancelled():
            load.exception()  # or asyncio complains, if the caller has left; /status shows a failed load
