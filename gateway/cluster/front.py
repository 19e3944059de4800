"""A front's fleet: its backends are nodes."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from gateway.backend.backend import Backend
from gateway.backend.http import TransportError
from gateway.cluster.node import Node, NodeBackend
from gateway.cluster.polling import Poller
from gateway.cluster.table import Offer
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Kind, OnProgress, Progress
from gateway.core.names import Names
from gateway.core.status import BackendLog, FleetStatus, State
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.fleet.base import Allowed, Lease, Model, check_kind, forbidden, not_found, only_of_kind
from gateway.fleet.blame import Cause, Fault
from gateway.fleet.demand import Demand
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics

T = TypeVar("T")
NODES_AT_ONCE = 32  # for an unload or a pull
_UNRESOLVED = ""  # the queue of requests whose model no node has named yet


class NodeLease(Lease):
    def __init__(self, poller: Poller, offer: Offer, node: Node, slots: int) -> None:
        self._poller, self._offer, self._node = poller, offer, node
        self.name = node.url
        self._slots: int | None = poller.table.claim(offer, node, slots)
        self.backend: Backend = NodeBackend(node, poller.table.capabilities(offer, node))

    def release(self, usage: Usage | None = None) -> None:
        if self._slots is not None:
            self._poller.table.release(self._offer, self._node, self._slots)
            self._slots = None

    async def fault(self, stalled: bool, reached: bool) -> Fault:
        self._poller.doubt(self._node)
        if stalled:
            return Fault(Cause.STALL, False, "its node stopped answering")
        return Fault(Cause.LOST if reached else Cause.OUTSIDE, False, "the connection to its node failed")


class Front:
    """The `Fleet` of a front, which leases a node for each request."""

    def __init__(self, settings: Settings, metrics: Metrics, journal: Journal) -> None:
        self._settings, self._discovers = settings, bool(settings.kubernetes)
        self._poller = Poller(settings, metrics, journal, self._changed)
        self._table = self._poller.table
        self._opened = asyncio.Event()
        self._seen = (0, False)
        self._queued: Counter[str] = Counter()
        self._been_up = False

    async def start(self, on_progress: OnProgress | None = None) -> None:
        if self._settings.kubernetes:
            # The client library takes some 60 MiB, which a list of nodes has no use for.
            from gateway.cluster.kubernetes import SliceWatch

            watch = SliceWatch(self._settings.kubernetes, self._poller.enlist)
            self._poller.tasks.spawn(watch.run())
        if ca := self._settings.tls.ca:
            self._poller.tasks.spawn(self._poller.follow_ca(ca))
        self.configure(self._settings)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._poller.configure(settings)
        if not self._discovers:
            self._poller.enlist(dict.fromkeys(settings.nodes, State.READY))

    def names(self) -> Names:
        return self._table.names

    def fallback_of(self, model: str) -> tuple[str, ...]:
        offer = self._table.find(model)
        return offer.described.fallback if offer else ()

    async def resolve(self, name: str | None, kind: Kind | None, allowed: Allowed) -> Model:
        self._forget_orphans()
        offers = self._table.offers
        if name:
            await self._wait(_UNRESOLVED, lambda: self._is_placed(name) or self._poller.settled)
            label = name
        else:
            await self._wait(_UNRESOLVED, lambda: self._poller.settled or (self._been_up and offers))
            models = (offer.model for offer in offers.values())
            label = only_of_kind({model.name: model.kind for model in models if allowed(model.name)}, kind)
        offer = self._table.find(label)
        if offer is None:
            raise not_found(label, filter(allowed, (each.model.name for each in offers.values())))
        if not allowed(offer.model.name):
            raise forbidden(offer.model.name)
        check_kind(offer.model.name, offer.model.kind, kind)
        return offer.model

    async def lease(self, model: str, demand: Demand, ahead: bool = False) -> NodeLease:
        for url in demand.avoid:
            if declined := self._table.nodes.get(url):
                declined.poll_due.set()  # it may have begun to drain

        def place() -> tuple[Offer, Node] | None:
            offer = self._table.find(model)
            node = offer and self._table.pick(offer, demand)
            return (offer, node) if offer and node else None

        offer, node = await self._wait(model, place, ahead)
        return NodeLease(self._poller, offer, node, demand.slots)

    def up_since(self, model: str) -> float:
        return 0  # a load is waited for on the node

    def spare_slots(self, model: str) -> int | None:
        offer = self._table.find(model)
        return self._table.spare_slots(offer) if offer else None

    async def unload(self, model: str) -> None:
        """Tells every node that offers it, since a report may be too old to show where it is loaded."""
        offer, nodes = self._table.find(model), self._table.nodes.values()
        holders = [node for node in nodes if offer and node.report and offer.key in node.report.models]
        await self._tell(holders, "/admin/unload", {"model": model})

    async def clear_cache(self, model: str | None, key: str | None) -> int:
        nodes, body = list(self._table.nodes.values()), {"model": model, "key": key}
        given = {name: value for name, value in body.items() if value}
        answers = await self._tell(nodes, "/admin/clear-cache", given)
        if missed := len(nodes) - len(answers):
            raise GatewayError(Code.BACKEND_FAILED, f"{missed} nodes take no requests, and were not cleared")
        return sum(each.get("conversations", 0) for each in answers)

    async def pull(self, name: str, on_progress: OnProgress) -> None:
        """Every node fetches the files. Progress counts nodes."""
        await self._wait(_UNRESOLVED, lambda: self._poller.settled)
        if not await self._tell(
            list(self._table.nodes.values()),
            "/api/pull",
            {"model": name, "stream": False},
            lambda done, total: on_progress(Progress(f"{name} on nodes", done, total)),
        ):
            raise not_found(name, (offer.model.name for offer in self._table.offers.values()))

    def logs(self, model: str) -> list[BackendLog]:
        return []

    async def described(self) -> None:
        """It knows what its nodes last said."""

    async def settled(self) -> dict[str, str]:
        return {}

    def status(self) -> FleetStatus:
        self._forget_orphans()
        models = tuple(
            replace(model, queued=model.queued + here) if (here := self._queued[model.name]) else model
            for model in self._table.summaries()
        )
        # It stays ready when its nodes go: requests wait here, where an unready front would refuse them.
        return FleetStatus("front", self._been_up, models, nodes=tuple(self._table.statuses.values()))

    async def close(self) -> None:
        await self._poller.tasks.cancel()

    def _is_placed(self, name: str) -> bool:
        """At the start, a node that has yet to report may have a better claim to a name than a pattern."""
        names = self._table.names
        return bool(names.find(name) if self._been_up else names.exact(name))

    def _forget_orphans(self) -> None:
        self._table.forget_orphans(time.monotonic() - self._settings.timeouts.queue)

    def _changed(self) -> None:
        """Most reports change nothing for the requests that wait, and must not wake them all."""
        self._been_up = self._been_up or self._poller.settled
        if (seen := (self._table.openings, self._poller.settled)) != self._seen:
            self._seen = seen
            self._opened.set()
            self._opened.clear()

    async def _wait(self, queue: str, find: Callable[[], T | None], ahead: bool = False) -> T:
        """The first thing that `find` finds, looking again whenever the table changes."""
        if found := find():
            return found
        limit, seconds = self._settings.limits.queue, self._settings.timeouts.queue
        what = f"no node is ready for model '{queue}'" if queue else "no node is ready"
        if self._queued[queue] >= limit and not ahead:
            message = f"{what}, and {limit} requests are waiting already (`limits.queue`)"
            raise GatewayError(Code.QUEUE_FULL, message, retry_after=1)
        self._queued[queue] += 1
        try:
            async with asyncio.timeout(seconds):
                while not (found := find()):
                    await self._opened.wait()
        except TimeoutError:
            message = f"{what} after {seconds:g} s (`timeouts.queue`); /status lists the nodes"
            raise GatewayError(Code.MODEL_UNAVAILABLE, message) from None
        finally:
            self._queued[queue] -= 1
        return found

    async def _tell(
        self, nodes: Sequence[Node], path: str, body: Json, on_step: Callable[[int, int], None] | None = None
    ) -> list[Json]:
        """Posts to the nodes that take requests, and returns the answers of those that knew the model."""
        nodes = [node for node in nodes if node.state in (State.READY, State.STARTING) and node.report]
        turns = asyncio.Semaphore(NODES_AT_ONCE)
        outcomes: list[GatewayError | Json] = []

        async def tell(node: Node) -> None:
            async with turns:
                try:
                    answer = await node.post(path, body, self._settings.timeouts.stall)
                except TransportError as failure:
                    outcomes.append(GatewayError(Code.BACKEND_FAILED, f"a node failed: {failure}"))
                except GatewayError as error:
                    outcomes.append(error)
                else:
                    await self._poller.poll(node)  # so that the caller's next look shows the change
                    outcomes.append(answer)
                if on_step:
                    on_step(len(outcomes), len(nodes))

        await asyncio.gather(*map(tell, nodes))
        for error in outcomes:
            if isinstance(error, GatewayError) and error.code is not Code.MODEL_NOT_FOUND:
                raise error
        return [each for each in outcomes if isinstance(each, dict)]
