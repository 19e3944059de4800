"""Where entries are kept: SQLite, in memory or in a file, or Valkey. Both follow the same rules."""

import sqlite3
import time
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Literal

from pydantic import SecretStr

from gateway.accounts.sqlite import Database
from gateway.accounts.store import default_folder
from gateway.config.settings import ResponsesSettings

Action = Literal["write", "read", "use", "delete"]  # to use an entry is to read it and make it young again
Entries = Mapping[str, str]  # values by name; only a write needs the values
Found = tuple[list[str | None], int]  # for each name its value, or None if there is none; and the bytes kept
VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    owner TEXT, name TEXT, used REAL, bytes INTEGER, value TEXT, PRIMARY KEY (owner, name)
);
CREATE INDEX IF NOT EXISTS by_age ON entries (used);
CREATE INDEX IF NOT EXISTS by_owner ON entries (owner, used);
CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, bytes INTEGER);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
    INSERT INTO owners VALUES (new.owner, new.bytes)
        ON CONFLICT (owner) DO UPDATE SET bytes = bytes + new.bytes;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
    UPDATE owners SET bytes = bytes - old.bytes WHERE owner = old.owner;
    DELETE FROM owners WHERE owner = old.owner AND bytes = 0;
END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_STATEMENTS = {
    "write": "INSERT INTO entries VALUES (:owner, :name, :now, :bytes, :value) RETURNING ''",
    "read": "SELECT value FROM entries WHERE owner = :owner AND name = :name",
    "use": "UPDATE entries SET used = :now WHERE owner = :owner AND name = :name RETURNING value",
    "delete": "DELETE FROM entries WHERE owner = :owner AND name = :name RETURNING ''",
}
_EVICT = """
DELETE FROM entries WHERE rowid = (SELECT rowid FROM entries
    WHERE owner = (SELECT owner FROM owners ORDER BY bytes DESC LIMIT 1) ORDER BY used LIMIT 1)
"""
_SCRIPT = f"""
local action, owner, size, max_age = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local prefix, clock, found = 'llama-gateway:v{VERSION}:responses:', redis.call('TIME'), {{}}
local now = clock[1] + clock[2] / 1e6
local values, used, owners = prefix .. 'values', prefix .. 'used', prefix .. 'owners'
local function count(entry, sign)
    local whose, bytes = string.match(entry, ':(.*)'), sign * redis.call('HSTRLEN', values, entry)
    if tonumber(redis.call('ZINCRBY', owners, bytes, whose)) <= 0 then redis.call('ZREM', owners, whose) end
    redis.call('INCRBY', prefix .. 'bytes', bytes)
    return whose
end
local function remove(entry)
    if redis.call('ZREM', used, entry) == 0 then return end
    redis.call('ZREM', used .. ':' .. count(entry, -1), entry)
    redis.call('HDEL', values, entry)
end
local function total() return tonumber(redis.call('GET', prefix .. 'bytes') or 0) end
for _, entry in ipairs(redis.call('ZRANGEBYSCORE', used, '-inf', now - max_age)) do remove(entry) end
for at = 5, #ARGV, 2 do
    local entry = ARGV[at] .. ':' .. owner
    if action == 'write' and redis.call('HSETNX', values, entry, ARGV[at + 1]) == 1 then count(entry, 1) end
    local value = redis.call('HGET', values, entry)
    table.insert(found, value and ((action == 'read' or action == 'use') and value or ''))
    if action == 'delete' then remove(entry) end
    if value and (action == 'write' or action == 'use') then
        redis.call('ZADD', used, now, entry)
        redis.call('ZADD', used .. ':' .. owner, now, entry)
    end
end
while total() > size do
    local before, largest = total(), redis.call('ZRANGE', owners, -1, -1)[1]
    remove(redis.call('ZRANGE', used .. ':' .. largest, 0, 0)[1])
    if total() == before then break end
end
return {{found, total()}}
"""


class SqliteEntries(Database):
    def __init__(self, file: Path | None = None) -> None:
        super().__init__(file, _SCHEMA, VERSION)

    async def apply(self, action: Action, owner: str, entries: Entries, bounds: ResponsesSettings) -> Found:
        def work(db: sqlite3.Connection) -> Found:
            found, now = [], time.time()
            with db:
                db.execute("DELETE FROM entries WHERE used <= ?", [now - bounds.max_age])
                for name, value in entries.items():
                    row = {"owner": owner, "name": name, "now": now, "value": value}
                    rows = db.execute(_STATEMENTS[action], row | {"bytes": len(value.encode())}).fetchall()
                    found.append(rows[0][0] if rows else None)
                while (total := db.execute("SELECT total(bytes) FROM owners").fetchone()[0]) > bounds.size:
                    db.execute(_EVICT)
            return found, total

        return await self.run(work)


class ValkeyEntries:
    def __init__(self, url: str) -> None:
        from gateway.accounts.valkey import ValkeyStore  # its client is large, and one machine does without

        self._valkey = ValkeyStore(url)

    async def apply(self, action: Action, owner: str, entries: Entries, bounds: ResponsesSettings) -> Found:
        pairs = chain.from_iterable(entries.items())
        found, size = await self._valkey.evaluate(_SCRIPT, action, owner, bounds.size, bounds.max_age, *pairs)
        return found, size

    async def close(self) -> None:
        await self._valkey.close()


def in_state(state: SecretStr | Path | str | None) -> SqliteEntries | ValkeyEntries:
    """The store in the config's `state`. Nothing is opened until it is first used."""
    if isinstance(state, SecretStr):
        return ValkeyEntries(state.get_secret_value())
    return SqliteEntries(None if state == "off" else Path(state or default_folder(), "responses.sqlite"))
