"""The store that several fronts share: Valkey or Redis. docs/reference/storage.md has the layout."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from datetime import date
from typing import Any
from urllib.parse import urlsplit

import orjson
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.accounts.store import COUNTS, Batch, Meter, Row, Unavailable

PREFIX = "llama-gateway:v1"
SECONDS = 2
GRACE = 60  # that a meter outlives its window by, for a front whose clock is behind
# A batch whose answer was lost is sent again, so each writer's last serial is kept, for 30 days.
_SETTLE = """
if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(ARGV[1]) then
    for _, command in ipairs(cjson.decode(ARGV[2])) do redis.call(unpack(command)) end
    redis.call('SET', KEYS[1], ARGV[1], 'EX', 2592000)
end
"""
# core/bucket.py, on the server's clock.
_TAKE = """
local size, per_second, clock = tonumber(ARGV[1]), tonumber(ARGV[2]), redis.call('TIME')
local now, kept = clock[1] + clock[2] / 1e6, redis.call('HMGET', KEYS[1], 'spent', 'at')
local spent = math.max(math.min(kept[1] or 0, size) - math.max(now - (kept[2] or now), 0) * per_second, 0)
local wait = math.max(spent + 1 - size, 0) / per_second
if wait == 0 then
    spent = spent + 1
    redis.call('HSET', KEYS[1], 'spent', tostring(spent), 'at', string.format('%.6f', now))
    redis.call('EXPIRE', KEYS[1], math.ceil(spent / per_second))
end
return {tostring(wait), tostring(spent)}
"""
_SEAT = """
local now = redis.call('TIME')[1]
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then
    local taken = KEYS[2] and tonumber(redis.call('GET', KEYS[2])) or 0
    for _, seat in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
        taken = taken + (string.match(seat, ':(%d+)$') or 1)
    end
    if taken >= tonumber(ARGV[2]) then return 0 end
end
redis.call('ZADD', KEYS[1], now + ARGV[3], ARGV[1])
return redis.call('EXPIRE', KEYS[1], ARGV[3])
"""
# If the answer is lost, this is sent again, and finds its own work.
_SWAP = """
local kept = redis.call('GET', KEYS[1]) or ''
if kept ~= ARGV[1] and kept ~= ARGV[2] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[2]) end
return 1
"""


class ValkeyStore:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        # One retry, at once, is for a connection that the server closed while it was idle.
        pool = BlockingConnectionPool.from_url(
            parts._replace(scheme=parts.scheme.replace("valkey", "redis")).geturl(),
            max_connections=8,
            decode_responses=True,
            protocol=2,
            retry=Retry(NoBackoff(), 1),
        )
        self._client: Any = Redis.from_pool(pool)
        self._settle, self._take, self._seat = map(self._client.register_script, (_SETTLE, _TAKE, _SEAT))

    async def settle(self, batch: Batch, meters: Sequence[Meter]) -> list[int]:
        async with _reachable():
            if batch.rows:
                receipt = f"{PREFIX}:writer:{batch.writer}"
                await self._settle([receipt], [batch.serial, orjson.dumps(_commands(batch))])
            if not meters:
                await self._client.ping()
                return []
            return [int(count or 0) for count in await self._client.mget(list(map(_meter, meters)))]

    async def rows(self, since: str, key: str | None) -> list[Row]:
        found: dict[tuple[str, str, str], dict[str, int]] = defaultdict(lambda: dict.fromkeys(COUNTS, 0))
        async with _reachable():
            days = await self._client.zrangebyscore(f"{PREFIX}:days", _ordinal(since), "+inf")
        for day in days:  # one at a time, so that a long history holds nothing up
            async with _reachable():
                fields = await self._client.hgetall(f"{PREFIX}:usage:{day}")
            for label, count in fields.items():
                owner, model, name = orjson.loads(label)
                if key in (None, owner):
                    found[owner, model, day][name] = int(count)
        return [Row(*row, *counts.values()) for row, counts in found.items()]

    async def evaluate(self, script: str, *arguments: str | float) -> Any:
        async with _reachable():
            return await self._client.eval(script, 0, *arguments)

    async def take_request(self, key: str, size: int, per_second: float) -> tuple[float, float]:
        async with _reachable():
            wait, spent = await self._take([f"{PREFIX}:rate:{key}"], [size, per_second])
        return float(wait), float(spent)

    async def take_seat(
        self, key: str, seat: str, most: int, seconds: int, meter: Meter | None = None
    ) -> bool:
        keys = [f"{PREFIX}:seats:{key}", *([_meter(meter)] if meter else [])]
        async with _reachable():
            return bool(await self._seat(keys, [seat, most, seconds]))

    async def leave_seat(self, key: str, seat: str) -> None:
        async with _reachable():
            await self._client.zrem(f"{PREFIX}:seats:{key}", seat)

    async def read_keys(self) -> str | None:
        async with _reachable():
            text: str | None = await self._client.get(f"{PREFIX}:keys")
        return text

    async def swap_keys(self, old: str | None, new: str | None) -> bool:
        async with _reachable():
            return bool(await self._client.eval(_SWAP, 1, f"{PREFIX}:keys", old or "", new or ""))

    async def close(self) -> None:
        with contextlib.suppress(Unavailable):
            async with _reachable():
                await self._client.aclose()


@contextlib.asynccontextmanager
async def _reachable() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(SECONDS):
            yield
    except (RedisError, OSError) as error:
        raise Unavailable(str(error) or f"no answer within {SECONDS} s") from None


def _commands(batch: Batch) -> list[list[str]]:
    """As text, since Lua would turn a large number into a float."""
    commands: list[tuple[object, ...]] = [
        ("ZADD", f"{PREFIX}:days", _ordinal(day), day) for day in {day for _, _, day in batch.rows}
    ]
    for (key, model, day), counts in batch.rows.items():
        for name, count in zip(COUNTS, counts, strict=True):
            label = orjson.dumps([key, model, name]).decode()
            commands.append(("HINCRBY", f"{PREFIX}:usage:{day}", label, count))
    for meter, tokens in batch.tokens.items():
        lifetime = meter[1].ends - int(time.time()) + GRACE
        commands += [("INCRBY", _meter(meter), tokens), ("EXPIRE", _meter(meter), lifetime)]
    return [list(map(str, command)) for command in commands]


def _meter(meter: Meter) -> str:
    key, window = meter
    return f"{PREFIX}:tokens:{window.period}:{window.ends}:{key}"


def _ordinal(day: str) -> int:
    return date.fromisoformat(day).toordinal()
