"""Usage that could not be written before a stop. It waits in files, for the next start with that `state`."""

import fcntl
import hashlib
import os
import secrets
from collections import Counter
from pathlib import Path

import orjson
import structlog

from gateway.accounts.store import Batch, UsageStore, Window, default_folder
from gateway.config.durable import exclusively, replace_file

log = structlog.get_logger()
VERSION = 1


def keep(store: UsageStore, batch: Batch) -> None:
    """If even that fails, the log has the counts."""
    rows = [[*row, counts] for row, counts in batch.rows.items()]
    tokens = [[key, *window, count] for (key, window), count in batch.tokens.items()]
    content = {"version": VERSION, "writer": batch.writer, "serial": batch.serial}
    file = _folder(store) / f"{secrets.token_hex(8)}.json"
    try:
        default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with exclusively(file.parent):
            replace_file(file, orjson.dumps(content | {"rows": rows, "tokens": tokens}))
    except OSError as error:
        log.error("usage lost", rows=rows, reason=str(error))
    else:
        log.warning("usage kept for the next start", file=str(file), rows=rows)


async def send(store: UsageStore) -> None:
    """Raises Unavailable. A file that cannot be read is left as it is."""
    for file in _folder(store).glob("*.json") if os.access(_folder(store), os.R_OK) else ():
        try:
            with file.open("rb") as held:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)  # another gateway may be starting too
                if file.exists():
                    await store.settle(_batch(held.read()), ())
                    file.unlink()
        except (BlockingIOError, FileNotFoundError):
            continue
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.error("kept usage cannot be read", file=str(file), reason=str(error))


def _batch(raw: bytes) -> Batch:
    content = orjson.loads(raw)
    if content["version"] > VERSION:
        raise ValueError(f"a later release wrote it (format {content['version']}); this one reads {VERSION}")
    rows = {(key, model, day): counts for key, model, day, counts in content["rows"]}
    tokens = Counter({(key, Window(period, ends)): count for key, period, ends, count in content["tokens"]})
    return Batch(content["serial"], content["writer"], rows, tokens)


def _folder(store: UsageStore) -> Path:
    return default_folder() / f"unsent-{hashlib.sha256(store.name.encode()).hexdigest()[:12]}"
