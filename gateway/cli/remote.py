"""A running gateway, as a command asks it."""

import os
from dataclasses import dataclass
from typing import Self

import aiohttp

from gateway.cli.serving.serve import own_url
from gateway.config.load import ENV_PREFIX, ConfigError
from gateway.config.settings import Settings, Tls
from gateway.config.tls import server_context, trust_in_gateway
from gateway.core.types import Json

KEY_VARIABLE = ENV_PREFIX + "KEY"
_STRANGE_ANSWER = (ValueError, LookupError, TypeError, AttributeError)  # of some other server


class Refused(ConfigError):
    """The gateway wants another key."""


class NoGateway(ConfigError):
    """Nothing answers at the address, or something that is no gateway does."""


@dataclass(frozen=True)
class Remote:
    """An HTTP client of a running gateway."""

    url: str
    key: str | None
    configured: bool = False  # the address is the config's, so its keys may be used
    tls: Tls = Tls()  # noqa: RUF009  # it is frozen
    lacks_config: bool = False  # none was given, and one might hold a key

    @classmethod
    def of(cls, settings: Settings, url: str | None) -> Self:
        """A key from the config goes only to the gateway that the config describes."""
        keys = [key.key for key in sorted(settings.api_keys, key=lambda each: (each.expired, not each.admin))]
        secret = None if url else next(filter(None, (*keys, settings.cluster_secret)), None)
        key = os.environ.get(KEY_VARIABLE) or (secret.get_secret_value() if secret else None)
        address = (url or own_url(settings)).rstrip("/").removesuffix("/v1")
        return cls(address, key, not url, settings.tls, not (url or settings.text))

    async def ask(
        self, path: str, body: Json | None = None, seconds: float | None = 10, method: str = ""
    ) -> Json:
        """With a body and no `method`, it is a POST."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method, url = method or ("POST" if body else "GET"), self.url + path
        trust = url.lower().startswith("https:") and trust_in_gateway(self.tls, self.configured)
        limit = aiohttp.ClientTimeout(total=seconds)
        try:
            async with aiohttp.request(
                method, url, json=body, headers=headers, timeout=limit, ssl=trust or True
            ) as got:
                if got.status == 401:
                    or_config = " or pass --config" if self.lacks_config else ""
                    raise Refused(f"{self.url} needs a valid key; set {KEY_VARIABLE}{or_config}")
                answer: Json = await got.json()
                if not got.ok:  # a code of 404 is a llama-server's
                    fault: type[ConfigError] = (
                        NoGateway if answer["error"].get("code") == 404 else ConfigError
                    )
                    fault = Refused if got.status == 403 else fault
                    raise fault(f"{self.url}: {answer['error']['message']}")
                return answer
        except aiohttp.ClientSSLError as error:
            advice = "SSL_CERT_FILE names a CA to trust"
            if self.configured and self.tls.cert:
                server_context(self.tls)  # which raises why the gateway has kept its old certificate
                advice = f"it does not present {self.tls.cert}, which is this config's `tls.cert`"
            raise ConfigError(f"{self.url}: {error}; {advice}") from None
        except (aiohttp.ClientError, TimeoutError, *_STRANGE_ANSWER) as error:
            raise NoGateway(f"no gateway answers at {self.url} ({error}); pass --url or --config") from None
