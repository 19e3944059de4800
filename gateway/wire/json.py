"""Request bodies: decoded within limits, so that no body holds the event loop for long."""

import asyncio
import codecs
import contextlib
import gc
import time
from collections.abc import Iterator

import orjson

from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.wire.outline import outline
from gateway.wire.structure import StructureLimit, punctuation, rough_punctuation

MAX_DEPTH = 254  # what orjson writes; llama-server's own parser recurses without a limit
MAX_KEYS = 16_384  # of one object, which llama-server reads in quadratic time
SMALL = 16_384  # bytes of a body that is too short to be costly
STEPS_A_TURN = 8
LONG_SECONDS = 0.005  # of work on a body, after which streams get a turn


async def weigh(raw: bytes) -> int:
    """Its length, or more if it has many tiny values. Raises `request_too_large` if they are too many."""
    with contextlib.suppress(GatewayError):
        if await _weight(rough_punctuation(raw)) <= len(raw):
            return len(raw)
    return max(len(raw), await _weight(punctuation(raw)))


async def decode_body(raw: bytes) -> Json:
    """For a body that is small, or has been weighed. Streams get a turn after each long step."""
    if len(raw) <= SMALL and raw.count(b"[") + raw.count(b"{") < MAX_DEPTH:
        return _parse(raw)
    started = time.monotonic()
    gc.disable()  # it would walk a large body again and again while that is being built
    try:
        body = _parse(raw)
    finally:
        gc.enable()
    await _make_way(started)
    started = time.monotonic()
    _check_outline(body)
    await _make_way(started)
    return body


async def _weight(steps: Iterator[bytes]) -> int:
    limit = StructureLimit("a body")
    for done, marks in enumerate(steps, 1):
        limit.spend(marks)
        if done % STEPS_A_TURN == 0:
            await asyncio.sleep(0)
    return limit.weight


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


async def _make_way(started: float) -> None:
    if (seconds := time.monotonic() - started) > LONG_SECONDS:
        await asyncio.sleep(0)  # the loop's clock is stale until it has turned
        await asyncio.sleep(3 * seconds)  # so that a short request meets only one such step
