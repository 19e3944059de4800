"""Keeps a front's routing table current: who is listed, and what each node says."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import structlog

from gateway.backend.http import TransportError
from gateway.backend.tasks import Tasks
from gateway.cluster.node import Node, ReportReader, node_endpoint
from gateway.cluster.table import RoutingTable
from gateway.config.load import ConfigError
from gateway.config.settings import Settings
from gateway.config.tls import trust_in_nodes
from gateway.config.watch import changes
from gateway.core.status import State
from gateway.fleet.blame import Cause
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics

log = structlog.get_logger()
POLL_SECONDS = 0.5
POLLS_PER_SECOND = 50  # over all nodes: a large cluster gets older reports, and not a busier front
FIRST_POLLS_PER_SECOND = 250
LEAST_GAP = 0.1  # between two polls of a node, however many requests ask for one


class Poller:
    def __init__(
        self, settings: Settings, metrics: Metrics, journal: Journal, on_change: Callable[[], None]
    ) -> None:
        self.table = RoutingTable()
        self._settings, self._metrics, self._journal = settings, metrics, journal
        self._on_change = on_change
        self._reader, self._trust = ReportReader(), trust_in_nodes(settings.tls)
        self.tasks = Tasks()
        self._unasked: set[Node] = set()

    @property
    def settled(self) -> bool:
        """Whether some node serves and all have been asked, so that an unknown model is truly unknown."""
        return not self._unasked and self.table.any_ready

    def configure(self, settings: Settings) -> None:
        before, self._settings = self._settings, settings
        if settings.cluster_secret != before.cluster_secret:
            self._reconnect()

    async def follow_ca(self, file: Path) -> None:
        async for _ in changes(lambda: [file]):
            try:
                self._trust = trust_in_nodes(self._settings.tls)
            except ConfigError as error:
                log.error("the old CA stays in use", reason=str(error))
            else:
                self._reconnect()

    def _reconnect(self) -> None:
        for node in self.table.nodes.values():
            node.endpoint = node_endpoint(node.url, self._settings, self._trust)
            node.poll_due.set()

    def enlist(self, listed: Mapping[str, State]) -> None:
        """Takes the whole list of nodes. One that has left it is followed until its streams end."""
        for url in listed.keys() - self.table.nodes.keys():
            node = Node(url, node_endpoint(url, self._settings, self._trust))
            self.table.add(node)
            self.tasks.spawn(self._follow(node, len(self._unasked) / FIRST_POLLS_PER_SECOND))
            self._unasked.add(node)
        for url, node in self.table.nodes.items():
            if node.listed is not listed.get(url):
                node.listed = listed.get(url)
                self.table.restate(node)
                node.poll_due.set()
        self._on_change()

    def doubt(self, node: Node) -> None:
        """Holds requests back from a node until it answers again."""
        node.suspect = True
        self.table.restate(node)
        node.poll_due.set()

    async def poll(self, node: Node) -> None:
        held, asked = node.held.copy(), time.monotonic()
        try:
            outcome = await node.fetch_report(self._reader)
        except TransportError as failure:
            if self._is_current(node, asked):
                self._failed(node, str(failure))
        else:
            if self._is_current(node, asked):
                was_answering = node.report and not node.failure
                node.answered_at = time.monotonic()
                # The report was made at some time in between, and counts the requests of that time.
                for offer in self.table.record(node, outcome, held | node.held):
                    self._metrics.declare(offer.model.name)
                self._journal.adopt(node.url, outcome.crashes)
                if not was_answering:
                    log.info("node found", node=node.url, models=len(outcome.models))
        self._unasked.discard(node)
        self._on_change()

    async def _follow(self, node: Node, delay: float) -> None:
        await asyncio.sleep(delay)
        while node.listed or node.leases:
            node.poll_due.clear()
            try:
                await self.poll(node)
            except Exception:  # or the node would keep its last state for ever
                log.exception("a poll failed", node=node.url)
                self._unasked.discard(node)
            await asyncio.sleep(LEAST_GAP)
            interval = max(POLL_SECONDS, len(self.table.nodes) / POLLS_PER_SECOND)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval * random.uniform(0.5, 1.5)):
                    await node.poll_due.wait()
        self.table.remove(node, time.monotonic())
        self._unasked.discard(node)
        self._on_change()
        log.info("node removed", node=node.url)

    def _is_current(self, node: Node, asked: float) -> bool:
        """A poll after an unload may overtake the regular one, or outlive the node."""
        if self.table.nodes.get(node.url) is not node or asked < node.asked_at:
            return False
        node.asked_at = asked
        return True

    def _failed(self, node: Node, reason: str) -> None:
        first, node.failure = node.failure is None, reason
        self.table.restate(node)
        if not first or node.state is not State.FAILED:
            return  # known already, or an orderly start or exit
        log.warning("node lost", node=node.url, reason=reason)
        self._journal.note("crash", "", Cause.LOST, f"node {node.url}: {reason}")
        for key, model in node.report.models.items() if node.report else ():
            if model.loaded:
                self._metrics.restarts.labels(self.table.offers[key].model.name, Cause.LOST).inc()
