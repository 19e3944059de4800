"""One request on its way through the pipeline, and what the phases have found out about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from gateway.config.settings import Settings
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError
from gateway.core.sender import Priority
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.base import Reading, Send
from gateway.fleet.base import Allowed, Lease, Model
from gateway.request.request import Request
from gateway.request.request import fingerprint
from gateway.node.scheduling.entities import Demand
from gateway.fleet.prefix import Mark
from gateway.checks.contract import Contract
from gateway.telemetry.observer import Observation
from gateway.backend.backend import Backend
from gateway.backend.http import Exchange
from gateway.wire.json import SMALL


@dataclass
class Job:
    request: Request
    settings: Settings  # as they were when it arrived
    allowed: Allowed
    observation: Observation
    headers: dict[str, str]  # of the response
    send: Send | None = None  # if the client streams

    # Set by the phases, in this order.
    offer: Model = field(init=False)  # the model that was asked for, which may be a variant
    model: Model = field(init=False)  # the one that has the processes
    reading: Reading = field(init=False)
    prefix: tuple[Mark, ...] = ()
    contract: Contract | None = None
    replicas: dict[str, Capabilities] = field(init=False)  # those of the model that have what it needs
    capabilities: Capabilities = field(init=False)  # of the one among them with the largest context
    body: Json = field(init=False)  # what the backend gets
    tokens: float = 0  # the most that it may put in a KV cache, apart from `growth`
    growth: int = 0  # the most tokens of an answer that can be paused
    generated: int = 0  # of those, as last reported
    seeded: bool = False  # such an answer would change if it were paused
    lease: Lease | None = None  # under which such an answer runs
    unfit: frozenset[str] = frozenset()  # the replicas that cannot serve it
    exchange: Exchange | None = None  # its latest with a backend
    measured: Usage | None = None  # of the answer, with what its last backend had cached
    hold: Callable[[int], None] | None = None  # claims that much memory for a plain answer, or raises
    output_began: bool = False  # the client has some of the answer, so that it cannot begin again
    response: bytes | None = None  # empty once a stream has been sent; it ends the pipeline

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self.request, self.model.name)

    @property
    def owner(self) -> str:
        """Who may benefit from its prompt. Saved states are filed under this."""
        return "" if self.settings.shares_prompts else f"of {self.request.sender.identity}"

    @property
    def priority(self) -> Priority:
        """A request can lower its key's priority, and never raise it."""
        request = self.request
        return Priority.LOW if request.body.get("service_tier") == "flex" else request.sender.priority

    @property
    def demand(self) -> Demand:
        """What the answer needs from a backend."""
        sender = self.request.sender
        return Demand(
            self.observation.record.arrived,
            sender.key,
            self.reading.slots,
            self.tokens,
            self.prefix,
            keep_alive=sender.keep_alive,
            unfit=self.unfit,
            priority=self.priority,
            growth=self.growth,
            generated=self.generated,
            seeded=self.seeded,
        )

    def read_head(self, backend: Backend, headers: Mapping[bytes, bytes]) -> None:
        """Takes the headers of a backend's response, and hangs up on one that there is no memory for."""
        if read := backend.header_reader(self.headers):
            read(headers)
        if self.hold and self.exchange and (size := int(headers.get(b"content-length", 0))) > SMALL:
            try:
                self.hold(size)
            except GatewayError as error:
                self.exchange.close(error)

    def question_demand(self, slots: int = 0) -> Demand:
        """What a question about the request needs."""
        arrived, key = self.observation.record.arrived, self.request.sender.key
        return Demand(arrived, key, slots, unfit=self.unfit, priority=self.priority)
