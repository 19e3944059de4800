"""Keeps a conversation's turns, and puts them in the place of a request's references to them."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Mapping

import orjson
import structlog

from gateway.accounts.store import Unavailable
from gateway.api.door.call import Call
from gateway.api.stored.stores import Action, SqliteEntries, in_state
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json

log = structlog.get_logger()
SWEEP_SECONDS = 60
_ID = re.compile(r"(?:resp|msg)_[0-9a-f]{32}")


class Turns:
    """The stored turns of all keys."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings, self.bytes = settings, 0
        self._stores = {"memory": SqliteEntries(), "state": in_state(settings().state)}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeper.cancel()
            for store in self._stores.values():
                await store.close()

    async def apply(self, action: Action, owner: str, entries: Mapping[str, str]) -> list[str | None]:
        bounds = self._settings().responses
        try:
            found, self.bytes = await self._stores[bounds.store].apply(action, owner, entries, bounds)
        except Unavailable as error:
            log.warning("stored responses are out of reach", reason=str(error))
            message = "stored responses are out of reach; try again"
            raise GatewayError(Code.STORE_UNAVAILABLE, message) from None
        return found

    async def _sweep(self) -> None:
        """Every action removes what is too old. This does so while there is none."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            with contextlib.suppress(GatewayError):
                await self.apply("read", "", {})


class OwnTurns:
    """The turns of one request's key. What is read from them counts as part of that request's body."""

    def __init__(self, turns: Turns, call: Call) -> None:
        self._turns, self._call, self._read = turns, call, 0

    async def response(self, name: str, action: Action = "use") -> Json | None:
        return next(iter(await self._get(action, name)), None)

    async def chain(self, name: str | None, prefix: str) -> list[tuple[Json, Json]] | None:
        """The input and the response of each turn up to this one; None if any is gone, or of another API."""
        found = []
        while name:
            if not (name.startswith(prefix) and (turn := await self._get("use", name, f"{name}.input"))):
                return None
            found.append((turn[1], turn[0]))
            name = turn[1]["previous"]
        return found[::-1]

    async def keep(self, previous: str | None, given: Json, response: Json) -> bool:
        """False if the store is down, or the turn would take half of it. The answer is still served."""
        parts = {f"{response['id']}.input": given | {"previous": previous}, response["id"]: response}
        encoded = {name: orjson.dumps(part) for name, part in parts.items()}
        if 2 * sum(map(len, encoded.values())) <= self._call.settings.responses.size:
            with contextlib.suppress(GatewayError):
                await self._apply("write", {name: each.decode() for name, each in encoded.items()})
                return True
        return False

    async def delete(self, name: str) -> bool:
        names = dict.fromkeys((name, f"{name}.input"), "")
        return bool(_ID.fullmatch(name)) and await self._apply("delete", names) != [None, None]

    async def _get(self, action: Action, *names: str) -> list[Json]:
        """All of them, or none."""
        values = await self._apply(action, dict.fromkeys(names, "")) if _ID.fullmatch(names[0]) else []
        if None in values:
            return []
        self._read += sum(len(each or "") for each in values)
        if self._read > (limit := self._call.settings.limits.body):
            message = f"the stored conversation is larger than {limit} bytes (`limits.body`)"
            raise GatewayError(Code.REQUEST_TOO_LARGE, message)
        await self._call.hold(self._read)
        return [orjson.loads(each or "") for each in values]

    async def _apply(self, action: Action, entries: Mapping[str, str]) -> list[str | None]:
        return await self._turns.apply(action, self._call.sender.identity, entries)
