"""One request in Ollama's API, and the requests that it becomes."""

import time
from collections.abc import Mapping
from dataclasses import replace

from gateway.api.door.call import Call
from gateway.api.routes.listing import look_up
from gateway.config.units import parse_lifetime
from gateway.core.errors import GatewayError, invalid
from gateway.core.model import Kind
from gateway.core.status import ModelStatus
from gateway.core.types import Json
from gateway.dialects.base import Dialect, Send
from gateway.dialects.fields import optional
from gateway.dialects.lookups import Tokenize
from gateway.dialects.ollama import requests
from gateway.dialects.ollama.replies import nanoseconds
from gateway.fleet.base import Fleet, Model
from gateway.pipeline import ANSWERED_BY, Pipeline


class OllamaCall:
    def __init__(self, pipeline: Pipeline, fleet: Fleet, call: Call, request: Json) -> None:
        self.pipeline, self.fleet, self.call, self.request = pipeline, fleet, call, request
        self.record, self.pinned, asked = call.observation.record, False, request.get("keep_alive")
        try:
            self.keep_alive = None if asked is None or asked == "" else parse_lifetime(asked)
        except ValueError as error:
            raise invalid(f"`keep_alive` is not valid; {error}", "keep_alive") from None

    async def resolve(self, kind: Kind | None) -> str:
        """For a request without input. Returns the model's name as the client wrote it."""
        asked = optional(self.request, "model", str)
        model: Model | ModelStatus
        if asked and self.keep_alive == 0:  # an unload, which must not download the model first
            model = await look_up(self.fleet, self.call, asked)
        else:
            model = await self.fleet.resolve(asked, kind, self.call.caller.may_use)
        self.pinned = model.pinned
        self.call.observation.resolved(model.name)
        return asked or model.name

    @property
    def answered_by(self) -> str:
        """The model's name as the client wrote it, unless another has answered."""
        asked = optional(self.request, "model", str)
        return asked if asked and ANSWERED_BY not in self.call.headers else self.record.model

    async def run(
        self, dialect: Dialect, body: Json, names: Mapping[str, str], send: Send | None = None
    ) -> bytes:
        """`names` has Ollama's word for each field that an error may name."""
        # The translation stands for the request, so that a quarantine holds whichever API it came by.
        request = self.call.request_for(dialect, body | {"model": self.request.get("model")}, send)
        if self.call.caller.admin and self.keep_alive is not None:  # it concerns everyone who uses the model
            request = replace(request, sender=request.sender._replace(keep_alive=self.keep_alive))
        try:
            return await self.pipeline.run(request)
        except GatewayError as error:
            raise requests.renamed(error, names) from None

    async def load_or_unload(self) -> str:
        """What a request without input does. Returns the reason that its answer gives."""
        if self.keep_alive == 0 and not self.call.caller.admin:
            return "pinned" if self.pinned else "kept"
        if self.keep_alive == 0:
            await self.fleet.unload(self.record.model)
            return "unload"
        # A question that takes no slot, and not a bare lease: on a front it has to reach the node.
        await self.run(Tokenize(), {"content": ""}, {})
        return "load"

    def durations(self) -> Json:
        """The load's is the wait for the model and for a slot."""
        total, load = map(nanoseconds, (time.monotonic() - self.record.arrived, self.record.queue_wait))
        return {"total_duration": total, "load_duration": load}
