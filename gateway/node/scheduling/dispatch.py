"""Which waiting request is served next, and where."""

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
    """Where a request whose turn it is runs, or None if it waits.

    A request waits for its cache only while that is cheaper than rebuilding it elsewhere. The wait so far
    counts, so a wrong estimate costs at most what the cache would have saved.
    """
    if len(serving) == 1:
        return serving[0] if serving[0].has_room(ticket.demand) else None
    if not (free := [each for each in serving if each.has_room(ticket.demand)]):
        return None
    # The seconds of prompt processing that each one's cache would save.
    saving = {
        each: each.cached_bytes(ticket.demand.marks) * each.deployment.seconds_per_byte for each in serving
    }
    best = min(free, key=lambda each: (-saving[each], each.busy / each.capacity.slots, each.used_at))
    for each in serving:
        if each not in free and saving[each] - saving[best] > max(_wait(each, now), now - ticket.since):
            return None
    return best


def _wait(replica: Replica, now: float) -> float:
    """The seconds until it is expected to have room."""
    oldest = next(iter(replica.tickets), None)
    return max(oldest.since + replica.deployment.seconds_per_request - now, 0) if oldest else 0
