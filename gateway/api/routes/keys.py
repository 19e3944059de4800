"""`/admin/keys`: make, list and revoke API keys."""

from dataclasses import dataclass
from functools import partial

import structlog
from aiohttp import web

from gateway.accounts import keys
from gateway.accounts.access import Access
from gateway.accounts.key_store import KeyStore
from gateway.accounts.keys import StoredKey
from gateway.api.door.call import Call, Gate, Route
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid

log = structlog.get_logger()
_NOT_LOCAL = "make the first key on the gateway's machine, with `llama-gateway keys add` or at localhost"


@dataclass(frozen=True)
class KeyRoutes:
    store: KeyStore
    access: Access

    def routes(self) -> list[Route]:
        # Not Gate.ADMIN, which is for work: that is refused in a drain, and ended by a change of keys.
        route = partial(Route, gate=Gate.LOOK)
        return [
            route("GET", "/admin/keys", self._list, "The keys, without their secrets, for an admin"),
            route("POST", "/admin/keys", self._add, "Make a key, as an admin. Its secret is shown once"),
            route("DELETE", "/admin/keys/{name}", self._revoke, "Revoke a key that was made, as an admin"),
        ]

    async def _list(self, call: Call) -> web.Response:
        self._authorize(call)
        why_not = self.store.problem or (None if call.caller.keyed or call.is_local else _NOT_LOCAL)
        listed = list(map(keys.describe, call.settings.api_keys))
        return call.json(
            {"keys": listed, "can_add": not why_not, "why_not": why_not, "loss": self.store.loss}
        )

    async def _add(self, call: Call) -> web.Response:
        self._authorize(call)
        if not (call.caller.keyed or call.is_local):
            raise GatewayError(Code.FORBIDDEN, _NOT_LOCAL)
        key, secret = keys.make(await call.read_json())
        await self.store.change(lambda stored: keys.with_key(stored, key, self._authorize(call)))
        log.info("key made", name=key.name, admin=key.admin, by=call.caller.name)
        call.headers["Cache-Control"] = "no-store"
        return call.json({"name": key.name, "key": secret})

    async def _revoke(self, call: Call) -> web.Response:
        def revoke(stored: list[StoredKey]) -> list[StoredKey]:
            rest = keys.without_key(stored, name, config := self._authorize(call))
            if not keys.has_admin(rest, config):
                raise invalid(f"`{name}` is the last admin's key; make another first", "name")
            return rest

        self._authorize(call)
        name = call.request.match_info["name"]
        await self.store.change(revoke)
        log.info("key revoked", name=name, by=call.caller.name)
        return call.json({"status": "revoked", "name": name})

    def _authorize(self, call: Call) -> Settings:
        """Asked again at a change, as the caller may have lost the right. Returns the config alone."""
        if not self.access.identify(call.request.headers).admin:
            raise GatewayError(Code.FORBIDDEN, "this needs a key with `admin: true`")
        own = tuple(each for each in call.settings.api_keys if not isinstance(each, StoredKey))
        return call.settings.model_copy(update={"api_keys": own})
