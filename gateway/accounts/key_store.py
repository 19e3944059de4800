"""Keeps the made keys under `state`, as one document that every gateway there reads twice a second.

A change is written only if the document is still the one that was read, so writers cannot undo each other.
"""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import structlog
from pydantic import SecretStr

from gateway.accounts import keys
from gateway.accounts.keys import StoredKey
from gateway.accounts.store import Unavailable, default_folder, store_in
from gateway.config.durable import exclusively, replace_file
from gateway.config.fields import StatePlace
from gateway.config.settings import KeyStoreState, Settings
from gateway.core.errors import Code, GatewayError, invalid

log = structlog.get_logger()
POLL_SECONDS = 0.5
SPREAD_SECONDS = POLL_SECONDS + 0.2  # until other processes have read a change
GRACE_SECONDS = 60  # for which the last keys read stay in force, so that Valkey can restart unnoticed
MAX_BYTES = 2**20


class KeyFile:
    """Holds the document on one machine, as `ValkeyStore` does for several. It raises OSError."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "keys.json"
        self.name = str(self._file)

    async def read_keys(self) -> str | None:
        """None if no key was ever made."""
        return self._read()

    async def swap_keys(self, old: str | None, new: str | None) -> bool:
        """Writes `new` durably, or with None deletes, unless what is there is no longer `old`."""

        def swap() -> bool:
            with exclusively(self._file.parent):
                if self._read() != old:
                    return False
                if new is None:
                    self._file.unlink()
                else:
                    replace_file(self._file, new.encode())
                return True

        return await asyncio.to_thread(swap)

    async def close(self) -> None:
        """It holds nothing open."""

    def _read(self) -> str | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._file.read_text(encoding="utf-8-sig")
        return None


class KeyStore:
    """The made keys as last read. `on_change` is called whenever other keys come into force."""

    def __init__(self, state: StatePlace | None, on_change: Callable[[], None] = lambda: None) -> None:
        self._document, self._on_change = store_in(state, KeyFile), on_change
        self._shared = isinstance(state, SecretStr)
        self.name = self._document.name if self._document else "`state: off`"
        self.problem = None if self._document else "with `state: off`, keys can only be in the config"
        self._text: str | None = None
        self.keys: list[StoredKey] = []
        self._state: KeyStoreState = "unused"
        self._read_at = -math.inf
        self._seen = self._began = False  # whether there has been a document, and we wrote the first
        # Valkey can come back empty, and at another address. This file tells a later start of the loss.
        self._marker = default_folder() / "valkey-keys-v1"
        self.loss: str | None = None  # what to tell an admin while the document is gone
        self._turn = asyncio.Lock()  # or a slow read could bring back a key that was revoked meanwhile

    def joined(self, config: Settings) -> Settings:
        return config.with_stored_keys(keys.beside(config, self.keys), self._state)

    async def start(self) -> None:
        """Reads the keys, and keeps them current until `aclose`."""
        self._seen = self._shared and os.path.exists(self._marker)  # noqa: PTH110  # pathlib's may raise
        await self._read()
        self._follower = asyncio.create_task(self._follow())

    async def aclose(self) -> None:
        self._follower.cancel()
        if self._document:
            await self._document.close()

    async def change(self, edit: Callable[[list[StoredKey]], list[StoredKey]]) -> None:
        """Once it returns, the change is durable, and in force here and on fronts that share the store."""
        async with self._turn:
            while True:
                await self._read()
                if self.problem or not self._document:
                    raise GatewayError(Code.KEYS_UNAVAILABLE, str(self.problem))
                text = keys.encode(edit(self.keys))
                if len(text) > max(MAX_BYTES, len(self._text or "")):
                    raise invalid("there is no room for another key; remove some that are not in use")
                try:
                    if await self._document.swap_keys(self._text, text):
                        break
                except (Unavailable, OSError) as error:
                    raise GatewayError(Code.KEYS_UNAVAILABLE, f"cannot write {self.name}: {error}") from None
            self._began |= not self._seen
            self._take(text, "used")
        await asyncio.sleep(SPREAD_SECONDS if self._shared else 0)

    async def take_back(self, key: StoredKey) -> None:
        """Undoes the adding of a key. A document that it began goes too, as it would close a gateway."""
        await self.change(lambda stored: [each for each in stored if each.id != key.id])
        is_own = self._began and not self.keys
        if self._document and is_own and await self._document.swap_keys(self._text, None):
            with contextlib.suppress(OSError):
                self._marker.unlink()

    async def _follow(self) -> None:
        while self._document:
            await asyncio.sleep(POLL_SECONDS)
            try:
                async with self._turn:
                    await self._read()
            except Exception:  # or no later revocation would be seen
                log.exception("the keys were not applied")

    async def _read(self) -> None:
        if not self._document:
            return
        try:
            text = await self._document.read_keys()
            if text is None and self._seen and not self.loss:
                undo = f"delete {self._marker} and restart" if self._shared else "restart"
                self.loss = f"the made keys are gone; make new ones with `keys add`, or {undo} to do without"
                log.error("made keys are refused", at=self.name, reason=self.loss)
            self._take(text, "used" if text is not None else "unreadable" if self._seen else "unused")
        except (Unavailable, OSError, ValueError) as error:
            if isinstance(error, ValueError) or time.monotonic() - self._read_at > GRACE_SECONDS:
                self._take(None, "unreadable", str(error))
            self.problem = f"the keys in {self.name} cannot be read: {error}"
        else:
            self.problem, self._read_at = None, time.monotonic()

    def _remember(self) -> None:
        self._seen = True
        try:
            if self._shared:
                with exclusively(self._marker.parent):
                    replace_file(self._marker, self.name.encode())
        except OSError as error:
            log.warning("a later start cannot tell if Valkey has lost the made keys", reason=str(error))

    def _take(self, text: str | None, state: KeyStoreState, fault: str | None = None) -> None:
        if text is not None and not self._seen:
            self._remember()
        self.loss = self.loss if text is None else None
        if (text, state) != (self._text, self._state):
            if fault:
                log.error("made keys are refused until they can be read", at=self.name, reason=fault)
            self.keys = [] if text is None else keys.decode(text)
            self._text, self._state = text, state
            self._on_change()
