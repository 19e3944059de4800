"""A budget that API keys share, so that no key can leave the others without."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

_Waiter = tuple[int, asyncio.Future[None]]


class FairShare:
    """A budget of bytes or places that API keys share fairly.

    A key may take more only while half of what it already holds stays free. Within a key, first come is first
    served. Among keys, the one that holds least goes first.
    """

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._held: Counter[str] = Counter()
        self._lines: dict[str, deque[_Waiter]] = {}  # the key that was served longest ago is first

    @property
    def waiting(self) -> int:
        return sum(map(len, self._lines.values()))

    def is_crowded(self, key: str, places: int) -> bool:
        """Whether the key has its part of a queue with this many places."""
        return key in self._lines and len(self._lines[key]) * len(self._lines) >= places

    def try_take(self, key: str, amount: int, had: int = 0) -> bool:
        """Never waits, nor minds who does. `amount` takes the place of what the caller `had`."""
        if amount > had and not self._fits(key, amount, had):
            return False
        self._add(key, amount - had)
        if amount < had:
            self._serve()
        return True

    async def take(self, key: str, amount: int = 1) -> None:
        if key not in self._lines and self.try_take(key, amount):
            return
        granted = asyncio.get_running_loop().create_future()
        self._lines.setdefault(key, deque()).append((amount, granted))
        try:
            await granted
        except asyncio.CancelledError:
            with suppress(KeyError, ValueError):
                self._lines[key].remove((amount, granted))
            self.give_back(key, 0 if granted.cancelled() else amount)
            raise

    async def take_within(self, key: str, amount: int, places: int, seconds: float) -> bool:
        """False if it finds no place in a queue of that many, or has to wait longer."""
        if self.is_crowded(key, places):
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.take(key, amount)
            return True
        return False

    def give_back(self, key: str, amount: int = 1) -> None:
        self._add(key, -amount)
        self._serve()

    @asynccontextmanager
    async def place(self, key: str) -> AsyncIterator[None]:
        await self.take(key)
        try:
            yield
        finally:
            self.give_back(key)

    def resize(self, size: int) -> None:
        self.size = size
        self._serve()

    def _fits(self, key: str, amount: int, had: int = 0) -> bool:
        """What is larger than the whole budget goes alone."""
        others = self.used - had
        return not others or 2 * (self.size - others - amount) >= self._held[key] - had

    def _add(self, key: str, amount: int) -> None:
        self.used += amount
        self._held[key] += amount
        if not self._held[key]:
            del self._held[key]

    def _serve(self) -> None:
        while any(map(self._serve_next, sorted(self._lines, key=self._held.__getitem__))):
            pass

    def _serve_next(self, key: str) -> bool:
        """False if the key's line cannot move."""
        if line := self._lines[key]:
            amount, granted = line[0]
            if not granted.cancelled():
                if not self._fits(key, amount):
                    return False
                self._add(key, amount)
                granted.set_result(None)
            line.popleft()
        del self._lines[key]
        if line:
            self._lines[key] = line
        return True
