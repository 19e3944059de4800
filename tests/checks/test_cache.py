import asyncio
from unittest.mock import AsyncMock

import pytest

from gateway.checks.cache import VerdictCache
from gateway.checks.sandbox.sandbox import SandboxExceeded
from gateway.core.errors import Code, GatewayError, invalid


def caused_by(cause: Exception) -> GatewayError:
    error = GatewayError(Code.UNSAFE_GRAMMAR, "Too slow.")
    error.__cause__ = cause
    return error


async def test_one_check_serves_everyone_even_if_its_starter_leaves():
    lookups: list[bool] = []
    cache, gate = VerdictCache(10_000, lookups.append), asyncio.Event()
    compute = AsyncMock(side_effect=gate.wait)
    starter, follower = (asyncio.create_task(cache.get("key", 1, compute)) for _ in range(2))
    await asyncio.sleep(0)
    starter.cancel()
    gate.set()
    assert await follower is await cache.get("key", 1, compute) is True
    assert (compute.await_count, lookups) == (1, [False, True, True])


@pytest.mark.parametrize(
    ("error", "checks"),
    [
        (invalid("No."), 1),
        (caused_by(SandboxExceeded("crashed")), 1),
        (caused_by(SandboxExceeded("took long", transient=True)), 2),
        (GatewayError(Code.BACKEND_FAILED, "Gone."), 2),
        (GatewayError(Code.QUEUE_FULL, "Busy."), 2),
    ],
)
async def test_a_refusal_is_remembered_and_a_passing_failure_is_not(error, checks):
    cache, compute = VerdictCache(10_000, lambda _: None), AsyncMock(side_effect=error)
    for _ in range(2):
        with pytest.raises(GatewayError, match=error.message):
            await cache.get("key", 1, compute)
    assert compute.await_count == checks


async def test_it_stays_within_its_bytes_and_forgets_the_oldest():
    cache, compute = VerdictCache(10_000, lambda _: None), AsyncMock(return_value=None)
    for key in [*range(20), 19, 0]:
        await cache.get(key, 1000, compute)
        assert 0 < cache.bytes <= 10_000
    assert compute.await_count == 21
    held = cache.bytes
    assert await cache.get("large", 1, AsyncMock(return_value="x" * 20_000)) == "x" * 20_000
    assert cache.bytes == held


async def test_a_check_that_nobody_waits_for_ends_and_the_next_asker_starts_anew():
    cache, ended = VerdictCache(10_000, lambda _: None), asyncio.Event()

    async def endless():
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    asker = asyncio.create_task(cache.get("key", 1, endless))
    await asyncio.sleep(0.01)
    asker.cancel()
    await asyncio.wait_for(ended.wait(), 20)
    assert await cache.get("key", 1, AsyncMock(return_value=7)) == 7
