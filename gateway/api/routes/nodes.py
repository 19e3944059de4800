"""What only a node knows, asked for by a front when someone wants to see it."""

import contextlib
from urllib.parse import urlencode

import orjson

from gateway.backend.http import Endpoint, TransportError
from gateway.config.settings import Settings
from gateway.core.types import Json

SECONDS = 3


async def ask_node(settings: Settings, url: str, path: str, **query: object) -> Json:
    """Empty if the node is gone, or is of a release without that route."""
    endpoint = Endpoint.with_key(url, settings.cluster_secret)
    with contextlib.suppress(TransportError, ValueError):
        answer = await endpoint.fetch("GET", f"{path}?{urlencode(query)}", seconds=SECONDS)
        if answer.status == 200:
            return dict(orjson.loads(answer.body))
    return {}
