"""llama-server's routes for saving, restoring and erasing a slot."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from gateway.backend.backend import Backend
from gateway.backend.errors import checked
from gateway.backend.http import TransportError
from gateway.backend.watchdog import Watchdog
from gateway.core.types import Json

_DRAFT_SECTION = b"SDFT"  # what the part of a file begins with that holds a draft's state


class Copied(NamedTuple):
    tokens: int
    size: int
    seconds: float


class SlotApi:
    """Calls a backend's /slots routes, which wait for its batch. Raises TransportError or GatewayError."""

    def __init__(self, backend: Backend, folder: Path, stall: Callable[[], float]) -> None:
        """`folder` is its `--slot-save-path`. That holds only links, so one serves both tiers."""
        self._backend, self._folder, self._stall = backend, folder, stall

    async def save(self, slot: int, file: Path) -> Copied:
        """After a failed write, some builds report 0 bytes."""
        with self._link_to(file) as name:
            said = await self._call(f"/slots/{slot}?action=save", {"filename": name})
        return Copied(said["n_saved"], said["n_written"], said["timings"]["save_ms"] / 1000)

    async def restore(self, slot: int, file: Path) -> Copied:
        with self._link_to(file) as name:
            said = await self._call(f"/slots/{slot}?action=restore", {"filename": name})
        return Copied(said["n_restored"], said["n_read"], said["timings"]["restore_ms"] / 1000)

    async def erase(self, slot: int) -> None:
        await self._call(f"/slots/{slot}?action=erase", {})

    async def overwrite(self, slot: int) -> None:
        """Puts one token there. Unlike a restore, that drops the slot's checkpoints on every build."""
        token = (self._backend.capabilities.n_vocab or 256) // 2
        least = {"prompt": [token], "n_predict": 1, "cache_prompt": False, "temperature": 0, "id_slot": slot}
        await self._call("/completion", least | {"response_fields": ["stop"]})

    async def processing(self) -> set[int]:
        return {each["id"] for each in await self._call("/slots", None) if each["is_processing"]}

    async def saves_drafts(self) -> bool:
        """Whether a saved state has that of the draft too. It is tried on a backend that has no requests."""
        await self.overwrite(0)
        await self.save(0, file := self._folder / "probe")
        found = _DRAFT_SECTION in file.read_bytes()
        file.unlink()
        return found

    @contextlib.contextmanager
    def _link_to(self, file: Path) -> Iterator[str]:
        link = self._folder / secrets.token_hex(16)
        link.symlink_to(file)
        try:
            yield link.name
        finally:
            link.unlink(missing_ok=True)

    async def _call(self, path: str, body: Json | None) -> Any:
        method, payload = ("GET", b"") if body is None else ("POST", orjson.dumps(body))
        exchange = await self._backend.endpoint.send(method, path, payload, keep_idle=1)
        await Watchdog(exchange, self._backend, self._stall(), float).wait()
        try:
            return orjson.loads(checked(exchange).decode(errors="replace"))
        except orjson.JSONDecodeError:
            raise TransportError("the backend's answer is not JSON") from None
