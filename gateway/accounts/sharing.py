"""The limits on requests that fronts enforce together. Each asks only after its own count has said yes."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Protocol, runtime_checkable

from gateway.accounts.store import Meter, Unavailable
from gateway.backend.tasks import Tasks
from gateway.core.bucket import Bucket

PATIENCE = 0.5  # of a request, with a store that is slow and not yet known to be down
SEAT_SECONDS = 15  # unless renewed, so that the seats of a front that has died come free
SECOND_TRY = 0.05  # a client's next request can overtake the word that its last has ended on another front
_Step = Callable[[], Awaitable[object]]


@runtime_checkable
class SharedStore(Protocol):
    """A store that gateways on several machines use. Every method may raise Unavailable."""

    async def take_request(self, key: str, size: int, per_second: float) -> tuple[float, float]:
        """As `Bucket.take`, and how much of the bucket is spent then."""

    async def take_seat(
        self, key: str, seat: str, most: int, seconds: int, meter: Meter | None = None
    ) -> bool:
        """Takes or renews a place among the key's requests in flight, unless the others take up `most`.

        A seat takes up one, or the number after a colon in its name. What a meter shows is taken up too.
        """

    async def leave_seat(self, key: str, seat: str) -> None: ...


class SharedLimits:
    """Enforces rate and concurrency across fronts. `reachable` gives the shared store, or None."""

    def __init__(self, reachable: Callable[[], SharedStore | None]) -> None:
        self._reachable = reachable
        self._keepers = Tasks()

    async def take_request(self, key: str, bucket: Bucket) -> float:
        """As `Bucket.take`. The bucket follows the shared one, and so can refuse a flood without asking."""
        wait = bucket.take(time.monotonic())
        if not wait and (store := self._reachable()):
            async with _or_alone():
                wait, bucket.spent = await store.take_request(key, int(bucket.size), bucket.per_second)
                bucket.at = time.monotonic()
        return wait

    async def take_seat(
        self, key: str, most: int, ended: asyncio.Event, size: int = 1, meter: Meter | None = None
    ) -> bool:
        """The seat is kept until `ended` is set, which must follow whatever this returns or raises."""
        if not (store := self._reachable()):
            return True
        key, seat = f"tokens\n{key}" if meter else key, f"{secrets.token_hex(8)}:{size}"
        take = partial(store.take_seat, key, seat, most, SEAT_SECONDS, meter)
        self._keepers.spawn(self._keep(take, partial(store.leave_seat, key, seat), ended))
        async with _or_alone():
            if not await take():
                await asyncio.sleep(SECOND_TRY)
                return await take()
        return True

    async def close(self) -> None:
        if self._keepers:
            await asyncio.wait(self._keepers, timeout=PATIENCE)

    async def _keep(self, take: _Step, leave: _Step, ended: asyncio.Event) -> None:
        while not ended.is_set():
            if not await wait_for(ended, SEAT_SECONDS / 3):
                async with _or_alone():
                    await take()
        with contextlib.suppress(Unavailable):
            await leave()


@contextlib.asynccontextmanager
async def _or_alone() -> AsyncIterator[None]:
    """Without an answer, this front's own count stands. The ledger's next tick reports it."""
    with contextlib.suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(PATIENCE):
            yield


async def wait_for(event: asyncio.Event, seconds: float) -> bool:
    """Whether it was set within that time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
