"""/api/tags, /api/ps, /api/show and /api/pull."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from gateway.api.door.call import Call
from gateway.api.routes.listing import look_up, offered
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.fields import optional
from gateway.dialects.ollama import listings, requests
from gateway.dialects.ollama.replies import line
from gateway.fleet.base import Fleet
from gateway.placement.place import HOST


@dataclass(frozen=True)
class ModelRoutes:
    fleet: Fleet
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def tags(self, call: Call) -> web.Response:
        await self.fleet.described()
        tags = [listings.tag(model, self.started) for model in offered(self.fleet, call)]
        return call.json(line({"models": tags}))

    async def ps(self, call: Call) -> web.Response:
        now, models = datetime.now(UTC), offered(self.fleet, call)
        loaded = [listings.process(each, now, HOST) for each in models if each.loaded and not each.base]
        return call.json(line({"models": loaded}))

    async def show(self, call: Call) -> web.Response:
        """Front ends ask this of every model that is listed, so it must not download one."""
        await self.fleet.described()
        model = await look_up(self.fleet, call, _name(await call.read_json()))
        return call.json(line(listings.show(model, self.started)))

    async def pull(self, call: Call) -> web.StreamResponse:
        request = await call.read_json()
        name, success = _name(request), line({"status": "success"})
        if not requests.streams(request):
            await self.fleet.pull(name, lambda progress: None)
            return call.json(success)
        stream = call.open_stream()
        await self.fleet.pull(name, lambda progress: stream.send(line(listings.step(progress))))
        stream.send(success)
        return await stream.finish()


def _name(request: Json) -> str:
    if name := optional(request, "model", str) or optional(request, "name", str):
        return name
    raise invalid("`model` is required", "model")
