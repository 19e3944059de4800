"""The interfaces of the stores for usage and for keys, and the batches of usage that are written."""

import os
import secrets
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol, get_args

from gateway.accounts.windows import Window, day_at, window_at
from gateway.config.units import Period

MAX_ROWS = 100_000  # that may wait for a store that is down
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")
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


class KeyDocument(Protocol):
    """Where made keys are kept. Every method but `close` may raise Unavailable or OSError."""

    name: str  # for people

    async def read_keys(self) -> str | None:
        """None if no key was ever made."""

    async def swap_keys(self, old: str | None, new: str | None) -> bool:
        """Writes `new` durably, or with None deletes, unless what is there is no longer `old`."""

    async def close(self) -> None: ...


def default_folder() -> Path:
    chosen = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not chosen.is_absolute():  # the XDG specification has any other value ignored
        usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
        chosen = Path(os.path.expanduser(usual))  # noqa: PTH111  # pathlib's raises for a user with no home
    return chosen / "llama-gateway"
