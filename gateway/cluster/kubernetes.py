"""Follows a Service's EndpointSlices. Whatever goes wrong, the last known nodes stand."""

import asyncio
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import orjson
import structlog
from kubernetes_asyncio import client, config

from gateway.cluster.slices import nodes_in
from gateway.config.settings import Kubernetes
from gateway.core.status import State
from gateway.core.types import Json

log = structlog.get_logger()
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
WATCH_SECONDS = 60  # the server ends each watch after this long
GRACE_SECONDS = 10  # so one that lasts this much longer has died in silence
FIRST_DELAY, LONGEST_DELAY = 0.25, 5


class SliceWatch:
    """Lists a Service's EndpointSlices and then watches them. `on_nodes` gets all nodes after each change."""

    def __init__(self, settings: Kubernetes, on_nodes: Callable[[dict[str, State]], None]) -> None:
        self._settings, self._on_nodes = settings, on_nodes
        self._slices: dict[str, Json] = {}
        self._nodes: dict[str, State] | None = None
        self._version: str | None = None  # where the next watch begins; None to list first

    async def run(self) -> None:
        delay, complaint = FIRST_DELAY, None
        while True:
            began = time.monotonic()
            try:
                await self._session()
                complaint = None
            except Exception as error:  # of the network, of credentials or their plugins, or of the server
                self._version = None
                reason = " ".join(str(error).split()) or type(error).__name__
                expired = isinstance(error, client.ApiException) and error.status == 410
                if reason != complaint and not expired:
                    log.warning("cannot follow EndpointSlices; keeping the known nodes", reason=reason)
                complaint = reason
            delay = FIRST_DELAY if time.monotonic() - began > LONGEST_DELAY else min(delay * 2, LONGEST_DELAY)
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    async def _session(self) -> None:
        """One watch. Credentials are read again each time, since tokens and certificates rotate."""
        async with asyncio.timeout(GRACE_SECONDS):
            configuration, namespace = await _credentials()
        async with client.ApiClient(configuration) as api:

            async def request(**options: Any) -> aiohttp.ClientResponse:
                # Raw JSON: the library's models cost more than all else, and refuse `endpoints: null`.
                response: Any = await client.DiscoveryV1Api(api).list_namespaced_endpoint_slice(
                    self._settings.namespace or namespace,
                    label_selector=f"kubernetes.io/service-name={self._settings.service}",
                    _preload_content=False,
                    **options,
                )
                assert isinstance(response, aiohttp.ClientResponse)
                if response.status != 200:
                    raise client.ApiException(response.status, (await response.text(errors="replace"))[:400])
                return response

            if self._version is None:
                async with asyncio.timeout(GRACE_SECONDS):
                    self._take_list(orjson.loads(await (await request()).read()))
            async with asyncio.timeout(WATCH_SECONDS + GRACE_SECONDS):
                events = await request(
                    watch=True,
                    resource_version=self._version,
                    allow_watch_bookmarks=True,
                    timeout_seconds=WATCH_SECONDS,
                )
                async for line in events.content:
                    self._take_event(orjson.loads(line))

    def _take_list(self, listing: Json) -> None:
        self._slices = {each["metadata"]["name"]: each for each in listing["items"] or ()}
        self._version = listing["metadata"]["resourceVersion"]
        self._publish()

    def _take_event(self, event: Json) -> None:
        subject = event["object"]
        match event["type"]:
            case "ERROR":
                raise client.ApiException(subject["code"], subject.get("message", "")[:400])
            case "ADDED" | "MODIFIED":
                self._slices[subject["metadata"]["name"]] = subject
            case "DELETED":
                self._slices.pop(subject["metadata"]["name"], None)
        self._version = subject["metadata"]["resourceVersion"]  # which is all that a BOOKMARK says
        self._publish()

    def _publish(self) -> None:
        scheme = "https" if self._settings.tls_name else "http"
        nodes = nodes_in(self._slices.values(), self._settings.port, scheme)
        if nodes != self._nodes:
            if not nodes:
                log.warning("the Service has no endpoints on this port", **self._settings.model_dump())
            self._nodes = nodes
            self._on_nodes(nodes)


async def _credentials() -> tuple[client.Configuration, str]:
    """With the namespace that they are for. As with kubectl, KUBECONFIG wins over a pod's own account."""
    configuration = client.Configuration()
    file = os.environ.get("KUBECONFIG")
    if not file and "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(
            configuration,
            token_filename=str(SERVICE_ACCOUNT / "token"),
            cert_filename=str(SERVICE_ACCOUNT / "ca.crt"),
        )
        return configuration, (SERVICE_ACCOUNT / "namespace").read_text().strip()
    await config.load_kube_config(file, client_configuration=configuration, persist_config=False)
    current: Any = config.list_kube_config_contexts(file)[1]
    return configuration, current["context"].get("namespace", "default")
