"""A node as a front sees it: how to call it, and what it last said."""

import asyncio
import ssl
import time
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

import orjson
from pydantic import BaseModel, SkipValidation, TypeAdapter

from gateway.backend.backend import Backend
from gateway.backend.errors import checked
from gateway.backend.http import Endpoint, HeaderReader, TransportError
from gateway.backend.watchdog import Watchdog
from gateway.config.settings import Settings
from gateway.core.capabilities import Capabilities
from gateway.core.model import name_key
from gateway.core.sender import Sender
from gateway.core.status import ModelStatus, State
from gateway.core.types import Json

STATUS_SECONDS = 5
IDLE_MODELS_SHARED = 4096


class Report(BaseModel):
    """A node's answer to /status."""

    role: Literal["node"]  # a front behind a front could pass a request round for ever
    ready: bool
    draining: bool
    models: SkipValidation[dict[str, ModelStatus]]  # by `name_key`
    saved: str = ""  # the conversations in its prompt cache
    crashes: tuple[Json, ...] = ()  # its latest, for the front's journal


class ReportReader:
    """Parses nodes' reports. They list mostly the same idle models, so each of those is parsed once."""

    def __init__(self) -> None:
        self._adapter = TypeAdapter(ModelStatus)
        self._shared = lru_cache(IDLE_MODELS_SHARED)(self._model)

    def read(self, body: bytes) -> Report:
        """Raises ValueError if it is not a node's status."""
        match orjson.loads(body):
            case {"models": list(models)} as status:
                return Report.model_validate(status | {"models": dict(map(self._parse, models))})
        raise ValueError("it lists no models")

    def _parse(self, model: Any) -> tuple[str, ModelStatus]:
        loaded = isinstance(model, dict) and model.get("loaded")
        return (self._model if loaded else self._shared)(orjson.dumps(model))

    def _model(self, encoded: bytes) -> tuple[str, ModelStatus]:
        model = self._adapter.validate_json(encoded)
        return name_key(model.name), model


def node_endpoint(url: str, settings: Settings, trust: ssl.SSLContext) -> Endpoint:
    secret, cluster = settings.cluster_secret, settings.kubernetes
    headers = {"Authorization": f"Bearer {secret.get_secret_value()}"} if secret else None
    return Endpoint(url, headers, trust, cluster.tls_name if cluster else None)


class Node:
    def __init__(self, url: str, endpoint: Endpoint) -> None:
        self.url, self.endpoint = url, endpoint
        self.row = 0  # in the routing table
        self.listed: State | None = State.STARTING  # as discovery has it; None once it is off the list
        self.report: Report | None = None
        self.failure: str | None = None  # why the last poll failed
        self.suspect = False  # a request has failed on it since the last poll
        self.asked_at = self.answered_at = 0.0
        self.leases = 0
        self.held: Counter[str] = Counter()  # slots that this front uses there, by model
        self.poll_due = asyncio.Event()

    @property
    def state(self) -> State:
        """Only a READY node is given new requests."""
        if self.listed in (None, State.DRAINING) or (self.report and self.report.draining):
            return State.STOPPED if self.failure else State.DRAINING
        if self.failure and not self.report and self.listed is State.STARTING:
            return State.STARTING  # its pod is not listening yet
        if self.failure or self.suspect:
            return State.FAILED
        ready = self.listed is State.READY and self.report and self.report.ready
        return State.READY if ready else State.STARTING

    async def fetch_report(self, reader: ReportReader) -> Report:
        """Raises TransportError, with what an operator needs to know."""
        try:
            async with asyncio.timeout(STATUS_SECONDS):
                answer = await self.endpoint.fetch("GET", "/status?events=0")
        except TimeoutError:
            raise TransportError(f"no answer to /status within {STATUS_SECONDS} s") from None
        if answer.status in (401, 403):
            raise TransportError("it refused this front; give both the same `cluster_secret`")
        try:
            return reader.read(answer.body)
        except ValueError:
            reason = f"its /status ({answer.status}) is not that of a llama-gateway node"
            raise TransportError(reason) from None

    async def post(self, path: str, body: Json, stall: float) -> Json:
        """Waits for as long as the node lives. Raises TransportError or GatewayError."""
        exchange = await self.endpoint.send("POST", path, orjson.dumps(body))
        await Watchdog(exchange, NodeBackend(self, Capabilities(0, 0)), stall, float).wait()
        return dict(orjson.loads(checked(exchange)))


class NodeBackend(Backend):
    """A node in the role of a backend."""

    def __init__(self, node: Node, capabilities: Capabilities) -> None:
        super().__init__(node.endpoint, capabilities)
        self._node = node

    def headers(self, request_id: str, sender: Sender) -> dict[str, str]:
        return super().headers(request_id, sender) | sender.as_headers()

    def header_reader(self, for_client: dict[str, str]) -> HeaderReader:
        """What a node says about a request, such as the keywords that it relaxed, is for the client."""

        def read(said: Mapping[bytes, bytes]) -> None:
            for name in said:
                if name.startswith(b"x-gateway-"):
                    for_client[name.decode("latin-1")] = said[name].decode("latin-1")

        return read

    async def wind_down(self, patience: float) -> TransportError | None:
        return None  # the node sees its own backends out

    def last_worked(self, patience: float) -> float:
        """A node watches its own backends, so one that answers at all is at work, or queueing or loading."""
        if time.monotonic() - self._node.answered_at > patience / 8:
            self._node.poll_due.set()
        return self._node.answered_at
