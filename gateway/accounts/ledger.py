"""Counts tokens in memory as they are used, and settles with the store about once a second.

A request is held against the count in memory. While the store is down, each gateway counts alone, and what
was used is written once it is back, by this process or the next.
"""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace

import structlog

from gateway.accounts import unsent
from gateway.accounts.sharing import PATIENCE, SharedLimits, SharedStore, wait_for
from gateway.accounts.sqlite import SqliteStore
from gateway.accounts.store import Batch, Row, Unavailable, UsageStore, Window, store_in, window_at
from gateway.config.fields import StatePlace
from gateway.config.units import Budget
from gateway.telemetry.journal import Journal
from gateway.telemetry.observer import Record, Sink

log = structlog.get_logger()
TICK = 1
LAST_WRITE_SECONDS = 5
WATCH_SECONDS = 60  # after its last request, for which a key's meter is read at every tick
# With fewer tokens left, one second of other fronts' traffic matters, so each request settles first.
NEARLY_SPENT = 100_000


@dataclass(slots=True)
class Balance:
    """How much of a key's token budget is used and reserved, in the present window."""

    window: Window
    limit: int = 0
    used: int = 0
    current: bool = False  # whether `used` holds what the store had at the last tick
    asked_at: float = 0
    reserved: int = 0  # by running requests
    line: asyncio.Lock = field(default_factory=asyncio.Lock)  # of those that wait to reserve
    freed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def left(self) -> int:
        return max(self.limit - self.used, 0)

    def turn(self, now: float) -> None:
        if now >= self.window.ends:
            self.window, self.used = window_at(self.window.period, now), 0


class Ledger(Sink):
    """Counts each key's tokens. With no store, budgets count from the start of the process."""

    def __init__(self, store: UsageStore | None, journal: Journal) -> None:
        self.store, self._journal = store, journal
        self.shared = store if isinstance(store, SharedStore) else None
        self.sharing = SharedLimits(lambda: None if self.problem else self.shared)
        self._balances: dict[str, Balance] = {}
        self._fresh: dict[tuple[str, str, int], list[int]] = defaultdict(lambda: [0, 0, 0, 0])  # by minute
        self._waiting = Batch(1)
        self._sent: Batch | None = None  # it may have arrived, so it is sent again unchanged
        self._due, self._settled = asyncio.Event(), asyncio.Event()
        self._followers: list[asyncio.Event] = []  # of the next write
        self._resumed = False  # whether what earlier processes left unsent has been written

    @property
    def problem(self) -> str | None:
        """Why the store is down."""
        return self._journal.state_error

    @property
    def unsaved_rows(self) -> int:
        return len(self._waiting.rows) + len(self._sent.rows if self._sent else ())

    def on_tokens(self, record: Record, prompt: int, cached: int, generated: int) -> None:
        key, now = record.identity, time.time()
        if key and self.store:
            counts = self._fresh[key, record.model, int(now) // 60]
            counts[0] += not any(record.total)
            counts[1] += prompt
            counts[2] += cached
            counts[3] += generated
        if balance := self._balances.get(key):
            balance.turn(now)
            balance.used += prompt + generated
            if self.shared and record.usage and not self.problem and balance.left < NEARLY_SPENT:
                self._due.set()

    def balance(self, key: str, budget: Budget) -> Balance:
        """As far as this gateway knows. If `is_doubtful`, `settle` brings it up to date."""
        balance, now = self._balances.get(key), time.time()
        if balance is None or balance.window.period != budget.period:
            balance = self._balances[key] = Balance(window_at(budget.period, now))
        balance.limit, balance.asked_at = budget.tokens, now
        balance.turn(now)
        return balance

    def is_doubtful(self, balance: Balance) -> bool:
        return not balance.current or (bool(self.shared) and 0 < balance.left < NEARLY_SPENT)

    async def settle(self, patience: float = PATIENCE) -> None:
        """Waits until the store has all that was counted, and its meters have been read."""
        if self.store and not self.problem:
            self._due.set()
            await wait_for(self._settled, patience)

    def once_settled(self, event: asyncio.Event) -> None:
        """Sets it after all that has been counted was sent to the store."""
        self._followers.append(event)
        self._due.set()

    async def rows(self, since: str, key: str | None) -> list[Row]:
        """Raises Unavailable rather than leave out what has not been written."""
        if self.store is None:
            raise Unavailable("the config has `state: off`")
        await self.settle(LAST_WRITE_SECONDS)
        if self.problem:
            raise Unavailable(self.problem)
        return await self.store.rows(since, key)

    @contextlib.asynccontextmanager
    async def running(self, catch_up: Callable[[], None]) -> AsyncIterator[None]:
        """`catch_up` brings in the tokens of the answers that are running."""
        stop = asyncio.Event()
        task = asyncio.create_task(self._keep_settling(catch_up, stop))
        try:
            yield
        finally:
            stop.set()
            self._due.set()
            await asyncio.wait([task], timeout=LAST_WRITE_SECONDS)
            task.cancel()
            self._gather()
            # With a writer of its own, the later batch cannot make the earlier look like a repeat.
            for batch in (self._sent, replace(self._waiting, writer=secrets.token_hex(8))):
                if self.store and batch and batch.rows:
                    unsent.keep(self.store, batch)
            await self.sharing.close()
            if self.store:
                await self.store.close()

    async def _keep_settling(self, catch_up: Callable[[], None], stop: asyncio.Event) -> None:
        tick_at = 0.0
        while True:
            last = stop.is_set()
            if last or time.monotonic() >= tick_at:
                tick_at = time.monotonic() + TICK
                catch_up()
            self._due.clear()
            settled, self._settled = self._settled, asyncio.Event()
            followers, self._followers = self._followers, []
            if self.store:
                await self._try_to_settle(self.store)
            for event in (settled, *followers):
                event.set()
            if last:
                return
            await wait_for(self._due, tick_at - time.monotonic())

    async def _try_to_settle(self, store: UsageStore) -> None:
        try:
            await self._write_and_read(store)
        except Exception as error:  # whatever it is, the next tick must come
            if not self.problem:
                message = f"usage cannot be kept in {store.name} (`state`): {error}"
                self._journal.note("state", "", "usage_unavailable", message)
                log.error("state unavailable", state=store.name, reason=str(error))
            self._journal.state_error = f"{store.name}: {error}"
        else:
            if self.problem:
                log.info("state available", state=store.name)
            self._journal.state_error = None

    async def _write_and_read(self, store: UsageStore) -> None:
        now = self._gather()
        if not self._resumed:
            await unsent.send(store)
            self._resumed = True
        if self._sent:
            await store.settle(self._sent, ())
        self._sent, self._waiting = self._waiting, Batch(self._waiting.serial + 1, self._waiting.writer)
        watched: dict[tuple[str, Window], Balance] = {}
        for key, balance in self._balances.items():
            if now - balance.asked_at < WATCH_SECONDS:
                balance.turn(now)
                watched[key, balance.window] = balance
            else:
                balance.current = False
        stored = await store.settle(self._sent, list(watched))
        self._sent = None
        self._gather()  # what was used meanwhile
        for (meter, balance), tokens in zip(watched.items(), stored, strict=True):
            if balance.window == meter[1]:
                balance.used, balance.current = tokens + self._waiting.tokens[meter], True

    def _gather(self) -> float:
        for (key, model, minute), counts in self._fresh.items():
            if any(counts):
                self._waiting.add(key, model, minute * 60, counts)
        self._fresh.clear()
        self._waiting.trim(now := time.time())
        return now


def usage_store(state: StatePlace | None) -> UsageStore | None:
    return store_in(state, SqliteStore)
