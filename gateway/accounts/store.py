"""The interface of the stores for usage, the batches that are written, and the windows that they count in."""

import os
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar, get_args

from pydantic import SecretStr

from gateway.config.fields import StatePlace
from gateway.config.units import Period

if TYPE_CHECKING:
    from gateway.accounts.valkey import ValkeyStore

T = TypeVar("T")
MAX_ROWS = 100_000  # that may wait for a store that is down
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")
_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}


class Window(NamedTuple):
    """A minute, hour, day or month of the calendar, in UTC so that every front agrees on it."""

    period: Period
    ends: int  # in Unix time


Meter = tuple[str, Window]  # what counts one key's tokens in one window


class Row(NamedTuple):
    key: str
    model: str
    day: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


@dataclass
class Batch:
    """Usage to be written at once. It fills every period's meter, so a new budget knows of earlier use."""

    serial: int
    writer: str = field(default_factory=lambda: secrets.token_hex(8))  # with `serial`, it tells a repeat
    rows: dict[tuple[str, str, str], list[int]] = field(default_factory=dict)  # COUNTS by key, model and day
    tokens: Counter[Meter] = field(default_factory=Counter)

    def add(self, key: str, model: str, moment: float, counts: Sequence[int]) -> None:
        row = self.rows.setdefault((key, model, day_at(moment)), [0] * len(COUNTS))
        row[:] = map(sum, zip(row, counts, strict=True))
        _, prompt, _, generated = counts
        for period in get_args(Period):
            self.tokens[key, window_at(period, moment)] += prompt + generated

    def trim(self, now: float) -> None:
        self.tokens = Counter({meter: count for meter, count in self.tokens.items() if meter[1].ends > now})
        for oldest in list(islice(self.rows, max(len(self.rows) - MAX_ROWS, 0))):
            del self.rows[oldest]


class Unavailable(Exception):
    """The store cannot be read or written now. The text says why, and holds no password."""


class UsageStore(Protocol):
    """Where usage is kept. Every method but `close` may raise Unavailable."""

    name: str  # for people

    async def settle(self, batch: Batch, meters: Sequence[Meter]) -> list[int]:
        """Adds the batch, and then reads the meters. After a failure, the same batch may be given again."""

    async def rows(self, since: str, key: str | None) -> list[Row]:
        """From that day on, in any order."""

    async def close(self) -> None: ...


def window_at(period: Period, moment: float) -> Window:
    if period in _SECONDS:
        return Window(period, (int(moment) // _SECONDS[period] + 1) * _SECONDS[period])
    today = datetime.fromtimestamp(moment, UTC)
    later = datetime(today.year, today.month, 1, tzinfo=UTC) + timedelta(days=31)
    return Window(period, int(later.replace(day=1).timestamp()))


def day_at(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def store_in(state: StatePlace | None, local: Callable[[Path], T]) -> "T | ValkeyStore | None":
    """The store for the config's `state`. Nothing is opened or connected to until it is first used."""
    if isinstance(state, SecretStr):
        from gateway.accounts.valkey import ValkeyStore  # its client is large, and one machine does without

        return ValkeyStore(state.get_secret_value())
    return None if state == "off" else local(state or default_folder())


def default_folder() -> Path:
    chosen = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not chosen.is_absolute():  # the XDG specification has any other value ignored
        usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
        chosen = Path(os.path.expanduser(usual))  # noqa: PTH111  # pathlib's raises for a user with no home
    return chosen / "llama-gateway"
