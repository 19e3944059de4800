"""/api/tags, /api/ps, /api/show and /api/pull."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from gateway.api.call import Call
from gateway.core.errors import invalid
from gateway.core.model import name_key
from gateway.core.status import ModelStatus
from gateway.core.types import Json
from gateway.dialects.fields import optional
from gateway.dialects.ollama import listings, requests
from gateway.dialects.ollama.replies import line
from gateway.fleet.base import Fleet
from gateway.policy.place import HOST
from gateway.wire.json import decode_body


@dataclass(frozen=True)
class Models:
    fleet: Fleet
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def tags(self, call: Call) -> web.Response:
        return call.json(
            line({"models": [listings.tag(model, self.started) for model in self._offered(call)]})
        )

    async def ps(self, call: Call) -> web.Response:
        now = datetime.now(UTC)
        loaded = [listings.process(model, now, HOST) for model in self._offered(call) if model.loaded]
        return call.json(line({"models": loaded}))

    async def show(self, call: Call) -> web.Response:
        """Front ends ask this of every model that is listed, so it must not download one."""
        name = _name(decode_body(await call.read()))
        model = self._find(call, name)
        if model is None:
            # This says why not, unless it finds a model that was pulled before a restart.
            found = await self.fleet.resolve(name, None, call.caller.may_use)
            model = self._find(call, found.name) or ModelStatus(found.name, kind=found.kind)
        return call.json(line(listings.show(model, self.started)))

    async def pull(self, call: Call) -> web.StreamResponse:
        request = decode_body(await call.read())
        name, success = _name(request), line({"status": "success"})
        if not requests.streams(request):
            await self.fleet.pull(name, lambda progress: None)
            return call.json(success)
        stream = call.open_stream()
        await self.fleet.pull(name, lambda progress: stream.send(line(listings.step(progress))))
        stream.send(success)
        return await stream.finish()

    def _offered(self, call: Call) -> list[ModelStatus]:
        return [model for model in self.fleet.status().models if call.caller.may_use(model.name)]

    def _find(self, call: Call, name: str) -> ModelStatus | None:
        key, offered = name_key(name), self._offered(call)
        return next((each for each in offered if key in map(name_key, (each.name, *each.aliases))), None)


def _name(request: Json) -> str:
    if name := optional(request, "model", str) or optional(request, "name", str):
        return name
    raise invalid("`model` is required", "model")
