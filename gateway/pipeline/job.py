"""One request on its way through the pipeline."""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import orjson

from gateway.core.types import Json
from gateway.dialects.answer import Usage
from gateway.dialects.base import Dialect
from gateway.fleet.base import Allowed
from gateway.upstream.http import Exchange
from gateway.wire.json import parse

# Fields that cannot be why a request takes a backend down.
_INCIDENTAL = ("model", "stream", "stream_options", "seed", "user", "metadata", "keep_alive")


@dataclass(slots=True)
class Record:
    """What the one exit logs and counts."""

    id: str
    api: str
    arrived: float = field(default_factory=time.monotonic)
    key: str = ""
    model: str = ""  # from the config, never from the request
    usage: Usage | None = None
    n_ctx: int = 0
    queue_wait: float | None = None
    first_token: float | None = None
    attempts: int = 0


@dataclass
class Job:
    dialect: Dialect
    body: Json
    raw: bytes  # as the client sent it
    record: Record
    allowed: Allowed
    headers: dict[str, str]  # of the response
    send: Callable[[bytes], None] | None = None  # takes whole events, if the client streams
    keep_alive: float | None = None
    forward_raw: bool = False  # for a body that is none of the gateway's business
    exchange: Exchange | None = None  # its latest with a backend

    @cached_property
    def fingerprint(self) -> bytes:
        body = parse(self.raw) if self.raw and not self.forward_raw else {}
        kept = {key: value for key, value in body.items() if key not in _INCIDENTAL}
        where = orjson.dumps([self.record.model, self.dialect.path])
        return hashlib.sha256(where + orjson.dumps(kept, option=orjson.OPT_SORT_KEYS)).digest()

    def adopt_headers(self, theirs: Mapping[str, str]) -> None:
        """What a node says about a request, such as the keywords that it relaxed, is for the client."""
        self.headers.update({name: theirs[name] for name in theirs if name.startswith("x-gateway-")})
