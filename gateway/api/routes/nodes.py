"""What only a node knows, asked for by a front when someone wants to see it."""

import contextlib
from urllib.parse import urlencode

import orjson

from gateway.backend.http import TransportError
from gateway.cluster.node import node_endpoint
from gateway.config.load import ConfigError
from gateway.config.settings import Settings
from gateway.config.tls import trust_in_nodes
from gateway.core.types import Json

SECONDS = 3


async def ask_node(settings: Settings, url: str, path: str, **query: object) -> Json:
    """Empty if the node is gone, or is of a release without that route."""
    with contextlib.suppress(TransportError, ValueError, ConfigError):
        endpoint = node_endpoint(url, settings, trust_in_nodes(settings.tls))
        answer = await endpoint.fetch("GET", f"{path}?{urlencode(query)}", seconds=SECONDS)
        if answer.status == 200:
            return dict(orjson.loads(answer.body))
    return {}
