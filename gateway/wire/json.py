"""Request bodies: decoded within limits, so that no body holds the event loop for long."""

import asyncio
import codecs
import gc
import time

import orjson

from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.wire.outline import outline
from gateway.wire.structure import Allowance, may_exceed, punctuation

MAX_DEPTH = 254  # what orjson writes; llama-server's own parser recurses without a limit
MAX_KEYS = 16_384  # of one object, which llama-server reads in quadratic time
LONG_SECONDS = 0.005  # of work on a body, after which streams get as long a turn


async def decode_body(raw: bytes) -> Json:
    """Streams get a turn after each long step."""
    if may_exceed(raw):
        allowance = Allowance("a body")
        for marks in punctuation(raw):
            allowance.spend(marks)
            await asyncio.sleep(0)
    started = time.monotonic()
    gc.disable()  # it would walk a large body again and again while that is being built
    try:
        body = _parse(raw)
        if time.monotonic() - started > LONG_SECONDS:
            await _make_way()
    finally:
        gc.enable()
    if len(raw) > MAX_KEYS or raw.count(b"[") + raw.count(b"{") >= MAX_DEPTH:
        _check_outline(body)
        if time.monotonic() - started > LONG_SECONDS:
            await _make_way()
    return body


def _parse(raw: bytes) -> Json:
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
        raise GatewayError(
            Code.REQUEST_TOO_LARGE,
            f"the body holds objects with too many keys: at most {MAX_KEYS:,} in one, and fewer if they are "
            "long or there are several. `logit_bias` also takes a list of [token, bias] pairs",
        )


async def _make_way() -> None:
    await asyncio.sleep(0)  # the loop's clock is stale until it has turned
    await asyncio.sleep(LONG_SECONDS)
