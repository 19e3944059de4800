"""One request in Ollama's API, and the jobs that it takes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import orjson

from gateway.api.door.call import Call
from gateway.api.routes.listing import look_up
from gateway.config.units import parse_lifetime
from gateway.core.errors import GatewayError, invalid
from gateway.core.model import Kind
from gateway.core.status import ModelStatus
from gateway.core.types import Json
from gateway.dialects.base import Dialect
from gateway.dialects.fields import optional
from gateway.dialects.lookups import Tokenize
from gateway.dialects.ollama import replies, requests
from gateway.fleet.base import Fleet, Model
from gateway.request.job import Job
from gateway.answer.naming import ANSWERED_BY
from gateway.pipeline.pipeline import Pipeline
from gateway.telemetry.observer import Record


@dataclass(slots=True)
class OllamaCall:
    pipeline: Pipeline
    fleet: Fleet
    call: Call
    request: Json
    keep_alive: float | None
    pinned: bool = False

    @classmethod
    async def read(cls, pipeline: Pipeline, fleet: Fleet, call: Call) -> Self:
        request = await call.read_json()
        asked = request.get("keep_alive")
        try:
            keep_alive = None if asked is None or asked == "" else parse_lifetime(asked)
        except ValueError as error:
            raise invalid(f"`keep_alive` is not valid; {error}", "keep_alive") from None
        return cls(pipeline, fleet, call, request, keep_alive)

    @property
    def record(self) -> Record:
        return self.call.observation.record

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

    def job(self, dialect: Dialect, body: Json) -> Job:
        # The translation stands for the request, so that a quarantine holds whichever API it came by.
        job = self.call.job(dialect, body | {"model": self.request.get("model")})
        if self.call.caller.admin:  # how long a model stays concerns everyone who uses it
            job.request = job.request._replace(sender=self.call.sender._replace(keep_alive=self.keep_alive))
        return job

    async def run(self, job: Job, names: Mapping[str, str]) -> bytes:
        try:
            return await self.pipeline.run(job)
        except GatewayError as error:
            raise requests.renamed(error, names) from None

    async def tokenize(self, text: str, special: bool = False) -> list[int]:
        job = self.call.job(Tokenize(), {"model": self.record.model, "content": text, "add_special": special})
        job.observation = job.observation.aside()
        tokens: list[int] = orjson.loads(await self.run(job, {}))["tokens"]
        return tokens

    async def load_or_unload(self) -> str:
        """What a request without input does. Returns the reason that its answer gives."""
        if self.keep_alive == 0 and not self.call.caller.admin:
            return "pinned" if self.pinned else "kept"
        if self.keep_alive == 0:
            await self.fleet.unload(self.record.model)
            return "unload"
        # A question that takes no slot, and not a bare lease: on a front it has to reach the node.
        await self.run(self.job(Tokenize(), {"content": ""}), {})
        return "load"

    def durations(self) -> Json:
        return replies.durations(time.monotonic() - self.record.arrived, self.record.queue_wait)
