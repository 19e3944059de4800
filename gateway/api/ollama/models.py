"""/api/tags, /api/ps and /api/show."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from gateway.api.door.call import Call
from gateway.api.routes.listing import look_up, offered
from gateway.config.models import ModelSettings
from gateway.core.errors import invalid
from gateway.core.status import ModelStatus
from gateway.core.types import Json
from gateway.dialects.fields import optional
from gateway.dialects.ollama import listings
from gateway.dialects.ollama.replies import line
from gateway.fleet.base import Fleet
from gateway.library.models.modelfile import with_modelfile
from gateway.node.variants import PoolWithVariants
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
        model = await look_up(self.fleet, call, model_name(await call.read_json()))
        return call.json(line(listings.show(model, self.started, self._presets(call, model))))

    def _presets(self, call: Call, model: ModelStatus) -> Json:
        """What its requests are given, and any chosen context. The config's are shown only to admins."""
        if not isinstance(pool := self.fleet, PoolWithVariants):
            return {}
        library, entry = pool.library, pool.catalog.entries.get(model.base or model.name)
        if not (entry and (own := library.offered.models.get(model.name))):
            return {}
        base = entry.model.settings
        if call.caller.admin:
            return base.defaults | own.defaults | base.overrides | own.overrides | {"num_ctx": base.context}
        from_ollama = with_modelfile(ModelSettings(source="any"), library.store.modelfile(base.source))
        added = own.own.defaults if library.record_of(model.name) else {}
        return from_ollama.defaults | added | {"num_ctx": base.context}


def model_name(request: Json) -> str:
    if name := optional(request, "model", str) or optional(request, "name", str):
        return name
    raise invalid("`model` is required", "model")
