"""Which waiting request is served next, and where."""

from gateway.policy.entities import Replica, Ticket
from gateway.policy.pick import Candidate, pick
from gateway.policy.queue import FairQueue


def next_grant(queue: FairQueue, serving: list[Replica], now: float) -> tuple[Ticket, Replica] | None:
    blocked = False
    for ticket in queue.in_turn() if serving else ():
        # Behind a request that fits nowhere only slotless ones pass, or it might never fit.
        if blocked and ticket.ask.slots:
            continue
        if (replica := assign(ticket, serving, now)) is not None:
            return ticket, replica
        if any(replica.has_room(ticket.ask) for replica in serving):
            continue  # it waits for its cache
        if ticket.ask.alone or not queue.slotless:
            return None
        blocked = True
    return None


def assign(ticket: Ticket, serving: list[Replica], now: float) -> Replica | None:
    """Where a request whose turn it is runs, or None if it waits."""
    if len(serving) == 1:
        return serving[0] if serving[0].has_room(ticket.ask) else None
    chosen = pick([_candidate(replica, ticket, now) for replica in serving], now - ticket.since)
    return None if chosen is None else serving[chosen]


def _candidate(replica: Replica, ticket: Ticket, now: float) -> Candidate:
    deployment = replica.deployment
    oldest = next(iter(replica.tickets), None)
    return Candidate(
        has_room=replica.has_room(ticket.ask),
        load=replica.busy / replica.capacity.slots,
        saving=replica.cached_bytes(ticket.ask.marks) * deployment.seconds_per_byte,
        wait=max(oldest.since + deployment.seconds_per_request - now, 0) if oldest else 0,
        last_used=replica.used_at,
    )
