"""Keys that are made by command or API: their stored format, and the rules for adding and revoking one."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from typing import Annotated, Self

import orjson
from pydantic import Field, ValidationError, model_validator

from gateway.config.fields import Expiry
from gateway.config.keys import ApiKey, Grant
from gateway.config.load import refusal_of
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json

VERSION = 1
PREFIX = "sk-lg-"
_RESERVED = re.compile(r"(?i)anonymous|front|key-[0-9a-f]+")  # what callers without a name are called
_UNITS = {1.0: "s", 60.0: "m", 3600.0: "h", 86400.0: "d"}


class NewKey(Grant):
    """All that the maker of a key may choose."""

    name: str
    admin: bool = False
    expires: Expiry | None = None


class StoredKey(ApiKey):
    """A key that is known only by the hash of its secret."""

    name: str
    id: str  # its name and a random suffix, so that a later key of that name inherits nothing
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    created: datetime

    @property
    def identity(self) -> str:
        return self.id

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        return self


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def make(wanted: Json) -> tuple[StoredKey, str]:
    """A new key, and its secret."""
    try:
        new = NewKey.model_validate(_without_nulls(wanted))
    except ValidationError as error:
        raise refusal_of(error) from None
    if not re.fullmatch(r"\w[\w.@+-]{0,63}", new.name):
        raise invalid("a key's name is up to 64 letters, digits and . _ @ + -", "name")
    if re.search(r"\d{16}", str(_terms(new)["limits"])):
        raise invalid("a limit has at most 15 digits; leave it out for none", "limits")
    secret, now = PREFIX + secrets.token_hex(24), datetime.now(UTC).replace(microsecond=0)
    own = {"id": f"{new.name}~{secrets.token_hex(4)}", "sha256": digest(secret), "created": now}
    key = StoredKey.model_validate(_without_nulls(_terms(new)) | own)
    if key.expired:
        raise invalid("`expires` is in the past", "expires")
    return key, secret


def with_key(stored: list[StoredKey], key: StoredKey, config: Settings) -> list[StoredKey]:
    names = {str(each.name).casefold() for each in (*config.api_keys, *stored)}
    if key.name.casefold() in names or _RESERVED.fullmatch(key.name):
        raise invalid(f"the name `{key.name}` is taken; each key needs a name of its own", "name")
    if not (names or key.admin):
        raise invalid("the first key closes the gateway to other callers, so it must be an admin's", "admin")
    return [*stored, key]


def without_key(stored: list[StoredKey], name: str, config: Settings) -> list[StoredKey]:
    if any(each.name == name for each in config.api_keys):
        raise invalid(f"the key `{name}` is in the config; remove it there", "name")
    rest = [each for each in stored if name.casefold() not in (each.name.casefold(), each.id.casefold())]
    if len(rest) == len(stored):
        raise GatewayError(Code.KEY_NOT_FOUND, f"there is no key `{name[:100]}`")
    return rest


def has_admin(stored: list[StoredKey], config: Settings) -> bool:
    keys = (*config.api_keys, *stored)
    return bool(config.key_of_fronts) or any(each.admin and not each.expired for each in keys)


def beside(config: Settings, stored: list[StoredKey]) -> list[StoredKey]:
    """The keys as callers know them. One whose name the config has since taken goes by its id."""
    taken = {each.name for each in config.api_keys}
    return [each.model_copy(update={"name": each.id}) if each.name in taken else each for each in stored]


def describe(key: ApiKey) -> Json:
    """For an admin. It holds neither the secret nor its hash."""
    created = key.created.isoformat() if isinstance(key, StoredKey) else None
    source = "state" if created else "config"
    return _terms(key) | {"source": source, "created": created, "expired": key.expired}


def encode(keys: list[StoredKey]) -> str:
    entries = [_terms(key) | {"id": key.id, "sha256": key.sha256, "created": key.created} for key in keys]
    return orjson.dumps({"version": VERSION, "keys": entries}).decode()


def decode(text: str) -> list[StoredKey]:
    """Raises ValueError unless all of it can be read."""
    try:
        document = orjson.loads(text)
        if (version := document["version"]) <= VERSION:
            return [StoredKey.model_validate(_without_nulls(each)) for each in document["keys"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("it is damaged; restore it from a backup, or delete it and make new keys") from None
    raise ValueError(f"a later release wrote it (format {version}); this one reads {VERSION}")


def _without_nulls(entry: Json) -> Json:
    """A config refuses `models` with no value, which in YAML is a slip."""
    return {name: value for name, value in entry.items() if value is not None}


def _terms(key: ApiKey | NewKey) -> Json:
    """As a config would spell them."""
    rate, budget = key.limits.rate, key.limits.tokens
    limits = {
        "concurrent": key.limits.concurrent,
        "rate": rate and f"{rate.requests}/{_UNITS[rate.seconds]}",
        "tokens": budget and f"{budget.tokens}/{budget.period}",
    }
    terms = key.model_dump(include={"name", "admin", "models", "priority"})
    return terms | {"limits": limits, "expires": key.expires and key.expires.isoformat()}
