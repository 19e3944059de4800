"""Request bodies: decoded within limits, so that no body holds the event loop for long."""

import codecs
import gc

import orjson

from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json

MAX_VALUES = 1_000_000
MAX_CONTAINERS = 120_000  # each costs ten times what a number does
MAX_DEPTH = 254  # what orjson writes; llama-server's own parser recurses without a limit


def decode_body(raw: bytes) -> Json:
    containers = raw.count(b"[") + raw.count(b"{")
    if len(raw) > MAX_VALUES and containers + raw.count(b",") > MAX_VALUES:
        raise GatewayError(Code.REQUEST_TOO_LARGE, f"the body holds more than {MAX_VALUES:,} values")
    if containers > MAX_CONTAINERS:
        raise GatewayError(
            Code.REQUEST_TOO_LARGE, f"the body holds more than {MAX_CONTAINERS:,} opening brackets"
        )
    gc.disable()  # it would walk a large body again and again while that is being built
    try:
        body = orjson.loads(raw.removeprefix(codecs.BOM_UTF8))
        if containers > MAX_DEPTH:
            orjson.dumps(body)
    except orjson.JSONDecodeError as error:
        raise invalid(f"the body is not valid JSON: {error}") from None
    except orjson.JSONEncodeError:
        raise invalid(f"the body is nested more than {MAX_DEPTH} levels deep") from None
    finally:
        gc.enable()
    if not isinstance(body, dict):
        raise invalid("the body must be a JSON object")
    return body
