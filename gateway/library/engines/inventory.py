"""The engines in the cache, and the small files that point at one of them."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gateway.core.types import Json
from gateway.library import conda
from gateway.library.disk import publish
from gateway.library.engines.cpu import vector_instructions
from gateway.library.failure import writing_to

PINNED = "v1.0.0"
CONDA = "conda-forge"
_RECEIPT = "engine.json"
_VERSION = 1


@dataclass(frozen=True, slots=True)
class Receipt:
    """The record of an installed engine, as its engine.json has it."""

    name: str
    origin: str  # release, archive, source or conda-forge
    key: str = ""  # a digest of what it was made from
    tags: tuple[str, ...] = ()
    server: str = "bin/llama-server"
    needs: tuple[str, ...] = ()  # vector instructions, since machines may share a cache
    gpus: tuple[str, ...] = ()  # those of the machine that a release was picked for
    installed: float = 0

    @property
    def runs_here(self) -> bool:
        return set(self.needs) <= set(vector_instructions())


@dataclass(frozen=True, slots=True)
class Inventory:
    folder: Path

    def __iter__(self) -> Iterator[Receipt]:
        """The last installed comes first."""
        found = filter(None, (self.read(each.name) for each in self.folder.glob("[!.]*/")))
        return iter(sorted(found, key=lambda each: (-each.installed, each.name)))

    def read(self, name: str) -> Receipt | None:
        with suppress(TypeError):
            if fields := _read(self.folder / name / _RECEIPT):
                lists: Json = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
                return Receipt(**fields | lists, name=name)
        if re.fullmatch(r"\d+-\w+", name) and os.access(self.folder / name / conda.RECEIPT, os.R_OK):
            return Receipt(name, CONDA)
        return None

    def made_from(self, key: str) -> Receipt | None:
        return next((each for each in self if each.key == key), None)

    def add(self, draft: Path, receipt: Receipt) -> Receipt:
        """Moves a finished folder in. It never replaces another: a name that is taken gets a suffix."""
        name = re.sub(r"[^a-z0-9._]+", "-", receipt.name.lower()).strip("-.")[:80] or "engine"
        if (self.folder / name).exists():
            name += f"-{receipt.key[:8]}"
        _write(draft / _RECEIPT, _fields(receipt))
        publish(draft, self.folder / name)
        return replace(receipt, name=name)

    def amend(self, receipt: Receipt) -> None:
        """Records that an engine was installed again."""
        _write(self.folder / receipt.name / _RECEIPT, _fields(receipt))

    def follow(self, pointer: str) -> Receipt | None:
        """The engine that `chosen` or `latest` points at, if it is there and runs on this CPU."""
        name = _read(self.folder / f"{pointer}.json").get("name")
        receipt = self.read(name) if isinstance(name, str) else None
        return receipt if receipt and receipt.runs_here else None

    def point(self, pointer: str, name: str) -> None:
        if _read(file := self.folder / f"{pointer}.json").get("name") != name:
            with writing_to(self.folder):
                _write(file, {"name": name})

    def forget(self, name: str) -> None:
        """So that a later engine of the same name does not inherit the user's choice."""
        for file in self.folder.glob("*.json"):
            if _read(file).get("name") == name:
                file.unlink()


def _read(file: Path) -> Json:
    with suppress(OSError, ValueError):
        fields = json.loads(file.read_bytes())
        if isinstance(fields, dict) and fields.pop("version", None) == _VERSION:
            return fields
    return {}


def _write(file: Path, fields: Json) -> None:
    draft = file.with_name(f".{file.stem}.{os.getpid()}")
    draft.write_text(json.dumps({"version": _VERSION} | fields))
    publish(draft, file)


def _fields(receipt: Receipt) -> Json:
    fields = asdict(replace(receipt, installed=time.time()))
    return {key: value for key, value in fields.items() if key != "name"}
