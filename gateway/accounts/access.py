"""Who is calling, and what they may do."""

import ipaddress
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from gateway.accounts.keys import PREFIX, StoredKey, digest
from gateway.config.keys import ApiKey, Grant
from gateway.config.settings import Settings
from gateway.core.bucket import Bucket
from gateway.core.errors import Code, GatewayError
from gateway.core.model import name_key
from gateway.core.names import Names
from gateway.core.sender import ANONYMOUS

_refused = partial(GatewayError, Code.INVALID_API_KEY)
_PRIVATE_SUFFIXES = (".local", ".internal", ".svc")  # nobody outside can make these resolve to us


@dataclass(slots=True)
class KeyLoad:
    """A key's requests in flight and its rate bucket. They outlive a reload."""

    running: int = 0
    bucket: Bucket | None = None


@dataclass(frozen=True, slots=True)
class Caller:
    """An authenticated key, or a caller without one, and what it may do."""

    name: str
    grant: Grant = field(default_factory=Grant)
    models: frozenset[str] | None = None
    admin: bool = False
    keyed: bool = True
    front: bool = False
    tally: KeyLoad = field(default_factory=KeyLoad)
    identity: str = ""  # under which its usage is kept; a front has none, as it keeps its own
    expires: float | None = None  # in Unix time
    names: Callable[[], Names] = Names  # as they are now: a front learns them from its nodes

    def may_use(self, model: str) -> bool:
        return (
            self.models is None
            or name_key(model) in self.models
            or model in self.names().granted(self.models)
        )

    def begin(self) -> None:
        """Counts a request as in flight; `end` must follow."""
        limits, tally = self.grant.limits, self.tally
        if limits.concurrent and tally.running >= limits.concurrent:
            raise too_many_in_flight(limits.concurrent)
        tally.running += 1

    def end(self) -> None:
        self.tally.running -= 1


class Access:
    """Authenticates requests against the keys in the settings: the config's, and those that were made."""

    def __init__(self, settings: Settings, names: Callable[[], Names] = Names) -> None:
        self._names = names
        self._tallies: dict[str, KeyLoad] = {}
        # Once guarded, it closes when its last key goes. Keys that are all commented out count too.
        self._was_guarded = bool(re.search(r"(?im)^api_keys *: *(#.*)?$", settings.text))
        self.configure(settings)

    @property
    def callers(self) -> list[Caller]:
        return [*self._keys.values(), *filter(None, [self._stranger])]

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._beyond_loopback = not settings.on_loopback
        # By digest, so the time that a lookup takes says nothing about which key is near.
        self._keys = {
            known: self._caller(key.name, key, admin=key.admin)
            for key in settings.api_keys
            if (known := _digest_of(key)) and key.name
        }
        if settings.key_of_fronts:
            secret = settings.key_of_fronts.get_secret_value()
            self._keys.setdefault(digest(secret), Caller("front", admin=True, front=True))
        # Beyond loopback it is never open by default. On loopback, a store that could not be read may turn
        # out to be empty, so that alone closes nothing for good.
        self._was_guarded |= bool(self._beyond_loopback or self._keys or settings.anonymous) or (
            settings.is_guarded and not settings.keys_unreadable
        )
        is_open = settings.allow_keyless or not self._was_guarded
        self._stranger = None
        if settings.anonymous:
            self._stranger = self._caller(ANONYMOUS, settings.anonymous, keyed=False)
        elif is_open and not (self._keys or settings.keys_unreadable):
            self._stranger = self._caller(ANONYMOUS, Grant(), admin=True, keyed=False)

    def identify(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "").strip()]
        for secret in offered if self._keys else ():
            if secret and (caller := self._keys.get(digest(secret))):
                if caller.expires and time.time() > caller.expires:
                    ended = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(caller.expires))
                    raise _refused(f"the API key `{caller.name}` expired at {ended}")
                return caller
        # SDKs insist on some key, so a gateway with none ignores it. Otherwise a wrong key is an error.
        if self._stranger is None or (self._keys and any(offered)):
            may_be_valid = not self._keys or any(each.startswith(PREFIX) for each in offered)
            if self._settings.keys_unreadable and may_be_valid:
                raise GatewayError(
                    Code.KEYS_UNAVAILABLE, "the gateway cannot read its keys; its log says why"
                )
            problem = "the API key is not valid" if any(offered) else "an API key is required"
            raise _refused(f"{problem}; send it as `Authorization: Bearer` or `x-api-key`")
        self.refuse_foreign_pages(headers)
        return self._stranger

    @property
    def needs_key(self) -> bool:
        return self._stranger is None

    @property
    def is_closed(self) -> bool:
        """Whether its last key has gone."""
        return not (self.callers or self._settings.keys_unreadable)

    @property
    def awaits_keys(self) -> bool:
        """Whether nobody can get in until the made keys can be read."""
        return self._settings.keys_unreadable and not self.callers

    def allows_origin(self, origin: str) -> bool:
        return origin.lower() in self._settings.cors_origins or "*" in self._settings.cors_origins

    def refuse_foreign_pages(self, headers: Mapping[str, str]) -> None:
        """Without a key, only the browser's word keeps another site's page from driving the gateway."""
        host = headers.get("Host", "localhost").lower()
        if not self._is_our_name(host[1:].partition("]")[0] if host[:1] == "[" else host.partition(":")[0]):
            raise GatewayError(Code.FORBIDDEN, "this host name is not in `allowed_hosts`")
        if (origin := headers.get("Origin")) is not None:
            foreign = origin.lower().partition("://")[2] != host and not self.allows_origin(origin)
        else:
            foreign = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if foreign:
            raise GatewayError(Code.FORBIDDEN, "pages of other origins are refused unless in `cors_origins`")

    def _is_our_name(self, name: str) -> bool:
        """A rebinding attack needs a public name that its owner points at this address."""
        allowed = self._settings.allowed_hosts
        if name in ("127.0.0.1", "localhost", *allowed) or name.endswith(".localhost") or "*" in allowed:
            return True
        if self._beyond_loopback and ("." not in name or name.endswith(_PRIVATE_SUFFIXES)):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name == self._settings.host.lower()
        return True

    def _caller(self, name: str, grant: Grant, admin: bool = False, keyed: bool = True) -> Caller:
        identity, expires = (grant.identity, grant.expires) if isinstance(grant, ApiKey) else (name, None)
        tally, rate = self._tallies.setdefault(identity, KeyLoad()), grant.limits.rate
        if rate:
            before = tally.bucket or Bucket(0, 0)
            spent = min(before.spent, rate.requests)
            tally.bucket = Bucket(rate.requests, rate.requests / rate.seconds, spent, before.at)
        models = None
        if grant.models is not None and "*" not in grant.models:
            models = frozenset(map(name_key, grant.models))
        ends = expires.timestamp() if expires else None
        return Caller(
            name, grant, models, admin, keyed, tally=tally, identity=identity, expires=ends, names=self._names
        )


def too_many_in_flight(most: int) -> GatewayError:
    return GatewayError(Code.RATE_LIMITED, f"this key may have {most} requests in flight", retry_after=1)


def _digest_of(key: ApiKey) -> str | None:
    if isinstance(key, StoredKey):
        return key.sha256
    return digest(key.key.get_secret_value()) if key.key else None
