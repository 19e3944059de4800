"""A running gateway, as a command asks it."""

import os
from dataclasses import dataclass
from typing import Self

import aiohttp

from gateway.cli.serving.serve import url_of
from gateway.config.load import ENV_PREFIX, ConfigError
from gateway.config.settings import Settings
from gateway.core.types import Json

KEY_VARIABLE = ENV_PREFIX + "KEY"
_STRANGE_ANSWER = (ValueError, LookupError, TypeError, AttributeError)  # of some other server


class NoGateway(ConfigError):
    """Nothing answers at the address, or something that is no gateway does."""


@dataclass(frozen=True)
class Remote:
    """An HTTP client of a running gateway."""

    url: str
    key: str | None
    configured: bool = False  # the address is the config's, so its keys may be used

    @classmethod
    def of(cls, settings: Settings, url: str | None) -> Self:
        """A key from the config goes only to the gateway that the config describes."""
        keys = [key.key for key in sorted(settings.api_keys, key=lambda each: (each.expired, not each.admin))]
        secret = None if url else next(filter(None, (*keys, settings.cluster_secret)), None)
        key = os.environ.get(KEY_VARIABLE) or (secret.get_secret_value() if secret else None)
        return cls(
            (url or url_of(settings.host, settings.port)).rstrip("/").removesuffix("/v1"), key, not url
        )

    async def ask(self, path: str, body: Json | None = None, seconds: float | None = 10) -> Json:
        """With a body, it is a POST."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method, url, limit = "POST" if body else "GET", self.url + path, aiohttp.ClientTimeout(total=seconds)
        try:
            async with aiohttp.request(method, url, json=body, headers=headers, timeout=limit) as got:
                if got.status == 401:
                    or_config = " or pass --config" if self.configured else ""
                    raise ConfigError(f"{self.url} needs a valid key; set {KEY_VARIABLE}{or_config}")
                answer: Json = await got.json()
                if not got.ok:
                    fault = NoGateway if answer["error"].get("code") == 404 else ConfigError  # a llama-server
                    raise fault(f"{self.url}: {answer['error']['message']}")
                return answer
        except (aiohttp.ClientError, TimeoutError, *_STRANGE_ANSWER) as error:
            raise NoGateway(f"no gateway answers at {self.url} ({error}); pass --url or --config") from None
