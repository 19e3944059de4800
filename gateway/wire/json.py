"""Request bodies: decoded within limits, so that no body holds the event loop for long."""

import asyncio
import codecs
import gc
import time

import orjson

from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.wire.outline import outline

MAX_VALUES = 1_000_000
MAX_CONTAINERS = 120_000  # each costs ten times what a number does
MAX_DEPTH = 254  # what orjson writes; llama-server's own parser recurses without a limit
MAX_KEYS = 16_384  # of one object, which llama-server reads in quadratic time
LONG_SECONDS = 0.005  # of work on a body, after which streams get as long a turn


async def decode_body(raw: bytes) -> Json:
    """Streams get a turn after each long step."""
    started = time.monotonic()
    containers = raw.count(b"[") + raw.count(b"{")
    # Those in strings count too: telling them apart is slow, and tool calls' arguments are parsed again.
    if len(raw) > MAX_VALUES and containers + raw.count(b",") > MAX_VALUES:
        raise _too_large(f"more than {MAX_VALUES:,} commas and opening brackets, in strings or outside")
    if containers > MAX_CONTAINERS:
        raise _too_large(f"more than {MAX_CONTAINERS:,} opening brackets, in strings or outside")
    gc.disable()  # it would walk a large body again and again while that is being built
    try:
        body = parse(raw)
        if time.monotonic() - started > LONG_SECONDS:
            await _make_way()
    finally:
        gc.enable()
    if containers >= MAX_DEPTH or len(raw) > MAX_KEYS:
        _check_outline(body)
        if time.monotonic() - started > LONG_SECONDS:
            await _make_way()
    return body


def parse(raw: bytes) -> Json:
    """Without the limits, for a body that has passed them."""
    try:
        body = orjson.loads(raw.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise invalid(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise invalid("the body must be a JSON object")
    return body


def _check_outline(body: Json) -> None:
    depth, comparisons = outline(body)
    if depth > MAX_DEPTH:
        raise invalid(f"the body is nested more than {MAX_DEPTH} levels deep")
    if comparisons > MAX_KEYS**2 // 2:
        raise _too_large(
            f"objects with too many keys: at most {MAX_KEYS:,} in one, and fewer if they are long or there "
            "are several. `logit_bias` also takes a list of [token, bias] pairs"
        )


def _too_large(what: str) -> GatewayError:
    return GatewayError(Code.REQUEST_TOO_LARGE, f"the body holds {what}")


async def _make_way() -> None:
    await asyncio.sleep(0)  # the loop's clock is stale until it has turned
    await asyncio.sleep(LONG_SECONDS)
