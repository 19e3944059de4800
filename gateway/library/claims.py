"""What the models of each gateway on a cache use of it, so that another's `rm` spares those files."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from gateway.library.disk import name_for, write

FORMAT = 1  # see docs/reference/storage.md
Uses = dict[str, list[str]]  # by model, its sources and paths


@dataclass(frozen=True, slots=True)
class Claims:
    """A file for each owner: a config, or a list of added models."""

    folder: Path

    def put(self, owner: str, uses: Uses) -> None:
        file, claim = self._file(owner), orjson.dumps({"format": FORMAT, "owner": owner, "models": uses})
        with suppress(OSError):  # a cache that is read-only loses nothing
            if not uses:
                file.unlink()
            elif not file.exists() or file.read_bytes() != claim:
                write(file, claim)

    def of_others(self, owners: Collection[str]) -> Uses:
        """Each under words that tell a user whose model it is."""
        uses: Uses = {}
        for file in {*self.folder.glob("*.json")} - {*map(self._file, owners)}:
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                claim = orjson.loads(file.read_bytes())
                whose = f"of {claim['owner']} (if that is gone, delete {file})"
                uses |= {f"'{name}' {whose}": [*map(str, used)] for name, used in claim["models"].items()}
        return uses

    def _file(self, owner: str) -> Path:
        return self.folder / f"{name_for(owner)}.json"
