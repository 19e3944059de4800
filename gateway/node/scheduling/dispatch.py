"""Which waiting request is served next, and where."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.node.scheduling.entities import Replica, Ticket
from gateway.node.scheduling.queue import FairQueue


def next_grant(queue: FairQueue, serving: list[Replica], now: float) -> tuple[Ticket, Replica] | None:
    # A request that finds no room claims the replicas that suit it, or it might never fit.
    unclaimed = serving
    for ticket in queue.in_turn(now) if serving else ():
        demand = ticket.demand
        if not (candidates := unclaimed if demand.slots else serving):
            continue
        if (replica := assign(ticket, candidates, now)) is not None:
            return ticket, replica
        if any(replica.has_room(demand) for replica in candidates):
            continue  # it waits for its cache
        unclaimed = [replica for replica in unclaimed if not replica.suits(demand)]
        if not unclaimed and (demand.alone or not queue.slotless):
            return None
    return None


def assign(ticket: Ticket, serving: list[Replica], now: float) -> Replica | None:
    """Where a request whose turn it is runs, or None if it waits."""
    if len(serving) == 1:
        return serving[0] if serving[0].has_room(ticket.demand) else None
    chosen = pick([_candidate(replica, ticket, now) for replica in serving], now - ticket.since)
    return None if chosen is None else serving[chosen]


class Candidate(NamedTuple):
    """What a replica has to offer one request."""

    has_room: bool
    load: float  # share of its slots in use
    saving: float  # seconds of prompt processing that its cache would save
    wait: float  # seconds until it is expected to have room
    last_used: float


def pick(candidates: Sequence[Candidate], waited: float) -> int | None:
    """The index of the replica to use now, or None to wait.

    A request waits for its cache only while that is cheaper than rebuilding it elsewhere. The wait so far
    counts, so a wrong estimate costs at most what the cache would have saved.
    """
    free = [at for at, candidate in enumerate(candidates) if candidate.has_room]
    if not free:
        return None
    best = min(free, key=lambda at: (-candidates[at].saving, candidates[at].load, candidates[at].last_used))
    for full in candidates:
        if not full.has_room and full.saving - candidates[best].saving > max(full.wait, waited):
            return None
    return best


def _candidate(replica: Replica, ticket: Ticket, now: float) -> Candidate:
    deployment = replica.deployment
    oldest = next(iter(replica.tickets), None)
    return Candidate(
        has_room=replica.has_room(ticket.demand),
        load=replica.busy / replica.capacity.slots,
        saving=replica.cached_bytes(ticket.demand.marks) * deployment.seconds_per_byte,
        wait=max(oldest.since + deployment.seconds_per_request - now, 0) if oldest else 0,
        last_used=replica.used_at,
    )
