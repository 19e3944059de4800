"""The settings of an API key. The comment on each is its entry in docs/reference/configuration.md."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import SecretStr, model_validator

from gateway.config.fields import (
    AnyCase,
    Expiry,
    Located,
    Name,
    Secret,
    Section,
)
from gateway.config.units import Count, RequestRate, TokenBudget


class KeyLimits(Section):
    concurrent: Count | None = None  # Requests in flight, queued ones included.
    rate: RequestRate | None = None  # Such as `10/s` or `120/m`. The whole number may come at once.
    tokens: TokenBudget | None = None  # A budget, such as `2000000/day` or `50M/month`.


class Grant(Section):
    models: tuple[Name, ...] | None = None  # What it may use and see, by name or pattern; by default all.
    limits: KeyLimits = KeyLimits()  # See the limits of a key.
    priority: Annotated[Literal["low", "normal", "high"], AnyCase] = "normal"  # `low`, `normal` or `high`.

    @model_validator(mode="before")
    @classmethod
    def _says_which(cls, data: Any) -> Any:
        """A list whose items are all commented out must not grant everything."""
        for key, value in data.items() if isinstance(data, dict) else ():
            if str(key).lower() == "models" and value is None:
                raise ValueError('`models` has no value; write `[]` for none, or `["*"]` for all')
        return data


class Anonymous(Grant):
    models: tuple[Name, ...]


class ApiKey(Grant):
    name: Name | None = None  # What logs, metrics and usage call it; by default `key-1`, `key-2` and so on.
    key: Secret | None = None  # The secret.
    key_file: Located | None = None  # In place of `key`: a file that holds it.
    key_env: str | None = None  # In place of `key`: a variable that holds it.
    admin: bool = False  # May use `/admin/*` and Ollama's `keep_alive`, change models, and see everything.
    expires: Expiry | None = None  # Its last day, like `2030-01-31`, or a time. UTC unless it has a zone.

    _fingerprint: str = ""  # of a key that was given no name, and is named by its position
    _unended: Path | None = None  # the file that it ends, if that may have been cut short

    @property
    def identity(self) -> str:
        """What its usage is kept under. It never passes to another key."""
        return self._fingerprint or self.name or ""

    @property
    def expired(self) -> bool:
        return bool(self.expires and self.expires < datetime.now(UTC))

    @property
    def unended(self) -> Path | None:
        return self._unended

    def completed(self, secret: SecretStr, position: int, unended: Path | None) -> Self:
        key = self.model_copy(update={"key": secret, "name": self.name or f"key-{position}"})
        key._unended = unended
        if not self.name:
            key._fingerprint = f"key-{hashlib.sha256(secret.get_secret_value().encode()).hexdigest()[:12]}"
        return key

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if [self.key, self.key_file, self.key_env].count(None) != 2:
            raise ValueError("give exactly one of `key`, `key_file` and `key_env`")
        return self
