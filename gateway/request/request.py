"""What a client asked for. It is a value: no phase changes it, or anything in its body."""

import hashlib
from typing import NamedTuple

import orjson

from gateway.core.edits import without
from gateway.core.sender import Sender
from gateway.core.types import Json
from gateway.dialects.base import Dialect

# Fields that cannot be why a request takes a backend down.
_INCIDENTAL = ("model", "stream", "stream_options", "seed", "user", "metadata", "keep_alive")


class Request(NamedTuple):
    dialect: Dialect
    body: Json
    sender: Sender
    payload: bytes | None = None  # forwarded in place of `body`, where that is none of the gateway's business


def fingerprint(request: Request, model: str) -> bytes:
    """The same for a client's own retries, so that they count toward a quarantine too."""
    what = [model, request.dialect.target(model)]
    body = orjson.dumps(without(request.body, *_INCIDENTAL), option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(orjson.dumps(what) + body).digest()
