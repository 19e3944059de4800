"""The store of one machine: an SQLite file, written by a thread of its own."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.accounts.store import Batch, Meter, Row, Unavailable

T = TypeVar("T")
VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS usage (
    key TEXT, model TEXT, day TEXT,
    requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, generated_tokens INTEGER,
    PRIMARY KEY (day, key, model)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS meters (
    key TEXT, period TEXT, ends INTEGER, tokens INTEGER,
    PRIMARY KEY (ends, period, key)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_ADD_ROW = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (day, key, model) DO UPDATE SET
    requests = requests + excluded.requests,
    prompt_tokens = prompt_tokens + excluded.prompt_tokens,
    cached_tokens = cached_tokens + excluded.cached_tokens,
    generated_tokens = generated_tokens + excluded.generated_tokens
"""
_ADD_TOKENS = """
INSERT INTO meters VALUES (?, ?, ?, ?)
ON CONFLICT (ends, period, key) DO UPDATE SET tokens = tokens + excluded.tokens
"""
_READ_METER = "SELECT coalesce(sum(tokens), 0) FROM meters WHERE key = ? AND period = ? AND ends = ?"
_READ_ROWS = "SELECT * FROM usage WHERE day >= :since AND key = coalesce(:key, key)"


class Database:
    """An SQLite file, or without one a database in memory. It is opened when it is first used."""

    def __init__(self, file: Path | None, schema: str, version: int) -> None:
        self._file, self._schema, self._version = file, schema, version
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._connection: sqlite3.Connection | None = None

    @property
    def exists(self) -> bool:
        return not self._file or os.access(self._file, os.F_OK)

    async def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def connected() -> T:
            try:
                if self._connection is None or not self.exists:
                    self._disconnect()  # or it would write on, to a file that has been removed
                    return work(self._connect())
                return work(self._connection)
            except (OSError, sqlite3.Error) as error:
                self._disconnect()
                raise Unavailable(getattr(error, "strerror", None) or str(error)) from None

        return await asyncio.get_running_loop().run_in_executor(self._thread, connected)

    def _connect(self) -> sqlite3.Connection:
        if self._file:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = self._connection = sqlite3.connect(self._file or ":memory:", timeout=2)
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > self._version:
            raise sqlite3.Error(
                f"a later release wrote it (format {version}); this one reads {self._version}"
            )
        # A commit then outlives the process, and does not wait for the disk.
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if not version:
            db.executescript(self._schema)
        return db

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class SqliteStore(Database):
    def __init__(self, folder: Path) -> None:
        self.file = folder / "usage.sqlite"
        self.name = str(self.file)
        super().__init__(self.file, _SCHEMA, VERSION)

    async def settle(self, batch: Batch, meters: Sequence[Meter]) -> list[int]:
        def work(db: sqlite3.Connection) -> list[int]:
            with db:
                if batch.rows:
                    db.executemany(_ADD_ROW, [(*row, *counts) for row, counts in batch.rows.items()])
                    db.executemany(_ADD_TOKENS, [(key, *at, n) for (key, at), n in batch.tokens.items()])
                    db.execute("DELETE FROM meters WHERE ends < ?", [time.time()])
                return [db.execute(_READ_METER, (key, *window)).fetchone()[0] for key, window in meters]

        return await self.run(work)

    async def rows(self, since: str, key: str | None) -> list[Row]:
        wanted = {"since": since, "key": key}
        return await self.run(lambda db: [Row(*each) for each in db.execute(_READ_ROWS, wanted)])
