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
        if len(serving) == 1:
            if serving[0].has_room(ticket.ask):
                return ticket, serving[0]
        else:
            candidates = [_candidate(replica, ticket, now) for replica in serving]
            if (chosen := pick(candidates, now - ticket.since)) is not None:
                return ticket, serving[chosen]
            if any(candidate.has_room for candidate in candidates):
                continue  # it waits for its cache
        if ticket.ask.alone or not queue.slotless:
            return None
        blocked = True
    return None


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
