"""The routing table: which node has which model, and how busy it is. No I/O, so a simulation can drive it.

A node is a row, and a model is a few columns. A report changes single cells, and a pick reads whole columns.
"""

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gateway.cluster.cache_index import CacheIndex
from gateway.cluster.node import Node, Report
from gateway.cluster.route import Candidates, route, seed, to_holder
from gateway.config.models import ModelSettings
from gateway.core.capabilities import Capabilities
from gateway.core.model import name_key
from gateway.core.names import Names
from gateway.core.status import ModelStatus, NodeStatus, State
from gateway.core.template_traits import TemplateTraits
from gateway.fleet.base import Model
from gateway.fleet.demand import Demand
from gateway.fleet.prefix import conversation_of

FIRST_ROWS = 16
# A node refuses what its template cannot continue, and any of its models may announce a call in its text.
_KNOWN_TO_NODE = TemplateTraits(continues_reasoning=True, calls_after_text=False)
_CHECKED_BY_NODE = ModelSettings.model_construct(checked=False)


class Offer:
    """One model's columns of the routing table: which nodes offer it, and how busy it is on each."""

    def __init__(self, first: ModelStatus, rows: int) -> None:
        self.key = name_key(first.name)
        self.seed = seed(self.key.encode())
        self.model = Model(first.name, _CHECKED_BY_NODE, first.kind)
        self.described = first
        self.offered = np.zeros(rows, np.bool_)
        self.broken = np.zeros(rows, np.bool_)  # its last load there failed
        self.slots = np.zeros(rows, np.int64)
        self.ours = np.zeros(rows, np.int64)  # this front's load, which is always current
        self.theirs = np.zeros(rows, np.int64)  # everyone else's, as of the last report
        self.active: dict[Node, ModelStatus] = {}  # where it has replicas, a queue, an error or a download
        self.summary: ModelStatus | None = None  # kept until a report changes it

    def grow(self, rows: int) -> None:
        for column in ("offered", "broken", "slots", "ours", "theirs"):
            setattr(self, column, np.pad(getattr(self, column), (0, rows)))

    def describe(self, status: ModelStatus) -> None:
        """Takes the latest word, but forgets nothing for a node that has not fetched the model yet."""
        old = self.described
        if status.spill_after != self.model.settings.spill_after:
            self.model.settings = _CHECKED_BY_NODE.model_copy(update={"spill_after": status.spill_after})
        self.model.kind = status.kind or old.kind
        if status.loaded or not old.loaded or status.aliases != old.aliases:
            card, context = status.card or old.card, status.context or old.context
            new = replace(status, kind=self.model.kind, card=card, context=context)
            if old.card and not status.card:
                new = replace(new, tools=old.tools, thinking=old.thinking, vision=old.vision)
            self.described = new

    def summarize(self) -> ModelStatus:
        alive = {node: each for node, each in self.active.items() if not node.failure}
        serving = [each for node, each in alive.items() if each.loaded and node.state is State.READY]
        expiries = [each.expires_in for each in serving if each.expires_in is not None]
        errors = (f"{node.url}: {each.error}" for node, each in alive.items() if each.error)
        return replace(
            self.described,
            name=self.model.name,
            pinned=self.model.pinned,
            loaded=bool(serving),
            context=min((each.context for each in serving if each.context), default=self.described.context),
            slots=sum(each.slots for each in serving),
            busy=sum(each.busy for each in alive.values()),
            queued=sum(each.queued for each in alive.values()),
            replicas=tuple(replica for each in alive.values() for replica in each.replicas),
            expires_in=max(expiries, default=None) if len(expiries) == len(serving) else None,
            error=None if serving else next(errors, None),
            progress=next((each.progress for each in alive.values() if each.progress), None),
        )


class RoutingTable:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}  # by URL
        self.offers: dict[str, Offer] = {}  # by `name_key`
        self.statuses: dict[str, NodeStatus] = {}
        self.openings = 0  # goes up whenever a request that found no node may now find one
        self._by_row: dict[int, Node] = {}
        self._free = list(range(FIRST_ROWS))
        self._seeds = np.zeros(FIRST_ROWS, np.uint64)
        self._ready = np.zeros(FIRST_ROWS, np.bool_)
        self._names: Names | None = None
        self._cache_index = CacheIndex()
        self._orphaned: dict[str, float] = {}  # when the last node that offered a model left

    @property
    def any_ready(self) -> bool:
        return bool(self._ready.any())

    @property
    def names(self) -> Names:
        if self._names is None:
            self._names = Names({each.model.name: each.described.aliases for each in self.offers.values()})
        return self._names

    def add(self, node: Node) -> None:
        if not self._free:
            self._grow()
        node.row = self._free.pop()
        self.nodes[node.url] = self._by_row[node.row] = node
        self._seeds[node.row] = seed(node.url.encode())
        self.restate(node)

    def remove(self, node: Node, now: float) -> None:
        """Its models stay known until `forget_orphans`: a pod that is replaced must not turn into a 404."""
        for key in node.report.models if node.report else ():
            if not self._withdraw(self.offers[key], node):
                self._orphaned[key] = now
        del self.nodes[node.url], self._by_row[node.row], self.statuses[node.url]
        self._ready[node.row] = False
        self._cache_index.record(node.row, "")
        self._free.append(node.row)

    def forget_orphans(self, before: float) -> None:
        for key in [key for key, since in self._orphaned.items() if since < before]:
            del self._orphaned[key]
            self._forget(self.offers[key])

    def record(self, node: Node, report: Report, held: Mapping[str, int]) -> list[Offer]:
        """Takes in a report, in which `held` is this front's own load. Returns the offers that are new."""
        before, new = node.report.models if node.report else {}, []
        node.report, node.failure, node.suspect = report, None, False
        self._cache_index.record(node.row, report.saved)
        for key in before.keys() - report.models.keys():
            if not self._withdraw(self.offers[key], node):
                self._forget(self.offers[key])
        for key, status in report.models.items():
            if status is before.get(key) and not status.queued + status.busy:
                continue
            if key not in self.offers:
                self.offers[key], self._names = Offer(status, len(self._seeds)), None
                new.append(self.offers[key])
            self._enter(self.offers[key], node, status, held.get(key, 0))
        self.restate(node)
        return new

    def restate(self, node: Node) -> None:
        """To be called after anything that may change `node.state`."""
        state, old = node.state, self.statuses.get(node.url)
        models = node.report.models if node.report else {}
        busy = 0 if node.failure else sum(model.busy for model in models.values())
        self.statuses[node.url] = NodeStatus(node.url, state, busy)
        self.openings += state is State.READY and not self._ready[node.row]
        self._ready[node.row] = state is State.READY
        if old is None or old.state is not state or node.failure:
            for key in models:
                if node in self.offers[key].active:
                    self.offers[key].summary = None

    def find(self, name: str) -> Offer | None:
        found = self.names.find(name)
        return self.offers[name_key(found)] if found else None

    def pick(self, offer: Offer, demand: Demand) -> Node | None:
        conversation = conversation_of(demand.marks) if demand.marks else random.getrandbits(64)
        ready = self._ready & offer.offered
        untried = ready.copy()
        for tried in filter(None, map(self.nodes.get, demand.avoid)):
            untried[tried.row] = False
        load = offer.ours + offer.theirs
        if demand.marks and (held := self._cache_index.of(conversation_of(demand.marks, offer.key))):
            nodes = Candidates(self._seeds, untried & ~offer.broken, offer.slots, load)
            if (row := to_holder(conversation, offer.seed, nodes, held)) is not None:
                return self._by_row[row]
        for usable in (untried & ~offer.broken, untried, ready):
            row = route(conversation, offer.seed, Candidates(self._seeds, usable, offer.slots, load))
            if row is not None:
                return self._by_row[row]
        return None

    def claim(self, offer: Offer, node: Node, slots: int) -> int:
        """Counts a request against a node, and returns what `release` must give back."""
        slots = min(slots, int(offer.slots[node.row]) or 1)  # a batch takes all of them, and no more
        offer.ours[node.row] += slots
        node.held[offer.key] += slots
        node.leases += 1
        return slots

    def release(self, offer: Offer, node: Node, slots: int) -> None:
        offer.ours[node.row] -= slots
        node.held[offer.key] -= slots
        node.leases -= 1
        if not node.held[offer.key]:
            del node.held[offer.key]

    def capabilities(self, offer: Offer, node: Node) -> Capabilities:
        status = offer.active.get(node, offer.described)
        context, ours = status.context or 0, status.api == "llama.cpp"
        return Capabilities(
            context, status.slots, vision=status.vision, traits=_KNOWN_TO_NODE, llama_cpp=ours
        )

    def spare_slots(self, offer: Offer) -> int | None:
        """Where it is not loaded, an idle node has room for the one request that loads it."""
        usable, load = self._ready & offer.offered & ~offer.broken, offer.ours + offer.theirs
        if (warm := usable & (offer.slots > 0)).any():
            return int(np.maximum(offer.slots - load, 0) @ warm)
        idle = any(not self.statuses[self._by_row[int(row)].url].busy for row in usable.nonzero()[0])
        return 1 if idle and not load @ usable else None

    def summaries(self) -> Iterator[ModelStatus]:
        for offer in self.offers.values():
            offer.summary = offer.summary or offer.summarize()
            yield offer.summary

    def _enter(self, offer: Offer, node: Node, status: ModelStatus, held: int) -> None:
        self.openings += not offer.offered[node.row]
        offer.offered[node.row] = True
        offer.broken[node.row] = bool(status.error) and not status.loaded
        offer.slots[node.row] = status.slots
        offer.theirs[node.row] = max(status.busy + status.queued - held, 0)
        offer.summary = None
        self._orphaned.pop(offer.key, None)
        if status.aliases != offer.described.aliases:
            self._names = None
        offer.describe(status)
        if status.replicas or status.queued or status.error or status.progress:
            replicas = tuple(replace(each, id=f"{node.url}/{each.id}") for each in status.replicas)
            offer.active[node] = replace(status, replicas=replicas)
        else:
            offer.active.pop(node, None)
        offer.model.pinned = status.pinned or any(each.pinned for each in offer.active.values())

    def _withdraw(self, offer: Offer, node: Node) -> bool:
        """Whether another node still offers it."""
        offer.offered[node.row] = False
        offer.active.pop(node, None)
        offer.summary = None
        return bool(offer.offered.any())

    def _forget(self, offer: Offer) -> None:
        del self.offers[offer.key]
        self._names = None

    def _grow(self) -> None:
        rows = len(self._seeds)
        self._seeds, self._ready = np.pad(self._seeds, (0, rows)), np.pad(self._ready, (0, rows))
        self._free += range(rows, 2 * rows)
        for offer in self.offers.values():
            offer.grow(rows)
