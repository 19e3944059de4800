"""The three frozen values that a request passes through, and the reply that is written meanwhile."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import orjson

from gateway.checks.contract import Contract
from gateway.config.settings import Settings
from gateway.core.capabilities import Capabilities
from gateway.core.edits import without
from gateway.core.sender import Priority, Sender
from gateway.core.types import Json
from gateway.dialects.base import Dialect, Reading, Send
from gateway.fleet.base import Allowed, Model
from gateway.fleet.demand import Demand
from gateway.fleet.prefix import PrefixMark
from gateway.telemetry.observer import Observation

S = TypeVar("S", bound="Request")
# Fields that cannot be why a request takes a backend down.
_INCIDENTAL = ("model", "stream", "stream_options", "seed", "user", "metadata", "keep_alive")


@dataclass(slots=True)
class Reply:
    """The way back to the client."""

    headers: dict[str, str] = field(default_factory=dict)
    send: Send | None = None  # if the client streams
    began: bool = False  # the client has some of the answer, so that it cannot begin again
    streams_calls: bool = True  # its API can show a call before that is whole
    hold: Callable[[int], None] | None = None  # claims that much memory for a plain answer, or raises


@dataclass(frozen=True)
class Request:
    """What a client asked for."""

    dialect: Dialect
    asked: Json  # its body
    sender: Sender
    settings: Settings  # as they were when it arrived
    allowed: Allowed
    observation: Observation
    reply: Reply
    payload: bytes | None  # forwarded in place of a body that is none of the gateway's business

    @property
    def owner(self) -> str:
        """Who may benefit from its prompt. Saved states are filed under this."""
        return "" if self.settings.shares_prompts else f"of {self.sender.identity}"

    @property
    def priority(self) -> Priority:
        """A request can lower its key's priority, and never raise it."""
        return Priority.LOW if self.asked.get("service_tier") == "flex" else self.sender.priority

    def becoming(self, stage: type[S], **fields: object) -> S:
        """The next value, with these fields added. A frozen dataclass's __init__ is far slower."""
        value = object.__new__(stage)
        vars(value).update(vars(self), **fields)
        return value


@dataclass(frozen=True)
class Admitted(Request):
    """A request whose model is known, and whose body has been read and checked."""

    offer: Model  # the model that was asked for, which may be a variant
    model: Model  # the one that has the processes
    reading: Reading
    prefix: tuple[PrefixMark, ...]
    contract: Contract | None  # what its constraints have become, once they are checked
    unfit: frozenset[str]  # the replicas that are known not to suit it

    @cached_property
    def fingerprint(self) -> bytes:
        """The same for a client's own retries, so that they count toward a quarantine too."""
        what = [self.model.name, self.dialect.target(self.model.name)]
        body = orjson.dumps(without(self.asked, *_INCIDENTAL), option=orjson.OPT_SORT_KEYS)
        return hashlib.sha256(orjson.dumps(what) + body).digest()

    def question_demand(self, slots: int = 0) -> Demand:
        """What a question about the request needs from a backend."""
        arrived = self.observation.record.arrived
        return Demand(arrived, self.sender.key, slots, unfit=self.unfit, priority=self.priority)


@dataclass(frozen=True)
class Prepared(Admitted):
    """A request with the body that its backend gets, and the room that it needs there."""

    replicas: Mapping[str, Capabilities]  # those of the model that have what it needs, by address
    capabilities: Capabilities  # of the one among them with the largest context
    body: Json
    tokens: float = 0  # the most that it may put in a KV cache, apart from `growth`
    growth: int = 0  # the most tokens of an answer that can be paused

    @property
    def demand(self) -> Demand:
        """What the answer needs from a backend."""
        body, sender = self.body, self.sender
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
            seeded=body.get("seed") not in (None, sender.seed) and body.get("temperature") != 0,
        )
