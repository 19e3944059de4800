"""Which running answers give way: to a shared cache that has run short, or to a higher priority."""

from collections.abc import Iterable, Iterator

from gateway.core.sender import Priority
from gateway.core.status import State
from gateway.fleet.demand import Demand
from gateway.node.scheduling.entities import Replica, Ticket

MAX_PAUSES = 16  # after so many, an answer keeps its slot, or it might never end


def for_cache(replica: Replica) -> Iterator[Ticket]:
    """The lowest priority first, and in that the youngest without a seed. The last always gets to its end."""
    excess = sum(each.tokens for each in replica.tickets if not each.pausing)
    excess -= replica.capacity.shared_tokens or 0
    for ticket in _in_order(each for each in replica.tickets if each.may_pause):
        if excess <= 0:
            return
        excess -= ticket.tokens
        yield ticket


def for_priority(demand: Demand, serving: list[Replica]) -> Ticket | None:
    """The next answer to pause so that `demand` can run. One goes at a time, and only if that will help."""
    if demand.priority is Priority.LOW or demand.alone:
        return None
    if any(each.pausing for replica in serving for each in replica.tickets):
        return None
    helpful = []
    for replica in serving:
        (slots, tokens), spare = replica.claim(demand), yielding(replica)
        slots += replica.busy - sum(each.slots for each in spare)
        tokens += replica.tokens - sum(each.tokens for each in spare)
        fits = slots <= replica.capacity.slots and tokens <= (replica.capacity.shared_tokens or 0)
        helpful += spare if fits and replica.suits(demand) and not replica.has_room(demand) else []
    return next(iter(_in_order(helpful)), None)


def for_memory(replicas: list[Replica]) -> list[Ticket]:
    """The answers that keep a replica from leaving, while a more urgent request waits for a load."""
    return [each for replica in replicas if replica.state is State.DRAINING for each in yielding(replica)]


def yielding(replica: Replica) -> list[Ticket]:
    """The answers that give way to a higher priority."""
    low = (each for each in replica.tickets if each.may_pause and each.demand.priority is Priority.LOW)
    return [each for each in low if not each.owed and each.demand.pauses < MAX_PAUSES]


def _in_order(tickets: Iterable[Ticket]) -> list[Ticket]:
    return sorted(tickets, key=lambda each: (each.demand.priority, each.demand.seeded, -each.demand.arrived))
