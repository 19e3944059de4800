"""What the scheduler keeps track of: deployments, their replicas, and the tickets of requests."""

from collections import Counter
from dataclasses import dataclass, field

from cachetools import LRUCache

from gateway.core.errors import GatewayError
from gateway.core.status import State
from gateway.fleet.demand import Demand
from gateway.fleet.prefix import PrefixMark
from gateway.placement.place import Shares, charged
from gateway.placement.plan import Plan

# A replica holds a process, and so memory, from STARTING until the pool reports it gone. That is why
# STOPPING and FAILED are states of their own: nothing may be loaded into that memory yet.
NEXT: dict[State, set[State]] = {
    State.STOPPED: {State.STARTING},
    State.STARTING: {State.READY, State.STOPPING, State.FAILED},
    State.READY: {State.DRAINING, State.FAILED},
    State.DRAINING: {State.STOPPING, State.FAILED},
    State.STOPPING: {State.STOPPED},
    State.FAILED: {State.BACKING_OFF},
    State.BACKING_OFF: {State.STOPPED},
}
CONVERSATIONS_PER_REPLICA = 1024
MAX_RESERVE = 1024  # tokens


@dataclass(frozen=True, slots=True)
class Capacity:
    """How much a loaded replica can take at once."""

    slots: int
    shared_tokens: int | None = None  # the size of the KV cache, if the slots share one
    address: str = ""  # of a server that someone else runs

    @property
    def reserve(self) -> int:
        """The room in a shared cache that is kept ahead of an answer which can be paused."""
        return min((self.shared_tokens or 0) // (2 * self.slots) + 2, MAX_RESERVE)


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's place in a queue, and then its claim on a replica's slots and KV cache."""

    model: str
    demand: Demand
    since: float = 0  # when it was queued, and then when it was granted
    replica: "Replica | None" = None
    slots: int = 0
    tokens: int = 0
    owed: bool = False  # its priority had been starved, so it keeps its slot
    may_pause: bool = False  # from when its answer begins until it is told to pause
    pausing: bool = False


@dataclass(eq=False)
class Deployment:
    """A plan and the replicas that follow it. A changed plan gets a new deployment."""

    plan: Plan
    layouts: tuple[Shares, ...]  # the plan's, until a load has shown better
    keep_alive: float
    lacked: Shares = field(default_factory=dict)  # what was free when its last load ran out of memory
    replicas: list["Replica"] = field(default_factory=list)
    wanted: bool = False
    preload_due: bool = False
    ready_at: float = 0
    used_at: float = 0
    error: GatewayError | None = None  # of the last load, until one succeeds
    seconds_per_request: float = 1
    seconds_per_byte: float = 0.00025  # of prompt; a guess of 1,000 tokens a second until one is timed

    @classmethod
    def of(cls, plan: Plan) -> "Deployment":
        deployment = cls(plan, plan.layouts, plan.keep_alive)
        deployment.replicas = [Replica(deployment, index) for index in range(plan.replicas)]
        return deployment

    def in_state(self, *states: State) -> list["Replica"]:
        return [replica for replica in self.replicas if replica.state in states]

    @property
    def idle(self) -> bool:
        return not any(replica.tickets or replica.state is State.STARTING for replica in self.replicas)

    @property
    def insists(self) -> bool:
        """Whether it may evict others although no request waits for it."""
        return self.plan.pinned and (self.wanted or self.preload_due)

    @property
    def occupies(self) -> bool:
        """Whether it counts against `max_loaded`."""
        return any(replica.shares for replica in self.replicas)


@dataclass(eq=False, slots=True)
class Replica:
    """One copy of a model, through all of its restarts."""

    deployment: Deployment
    index: int
    state: State = State.STOPPED
    shares: Shares = field(default_factory=dict)
    capacity: Capacity = Capacity(0)
    tickets: dict[Ticket, None] = field(default_factory=dict)  # oldest first
    busy: int = 0
    tokens: int = 0
    exclusive: bool = False
    used_at: float = 0
    ready_at: float | None = None
    retry_at: float = 0
    failures: int = 0  # in a row
    restarts: int = 0
    # The last marks of the prompts that it has served: the conversations that it has cached.
    served: LRUCache[bytes, None] = field(default_factory=lambda: LRUCache(CONVERSATIONS_PER_REPLICA))

    @property
    def id(self) -> str:
        return f"{self.deployment.plan.name}/{self.index}"

    def move(self, state: State) -> None:
        if state not in NEXT[self.state]:
            raise RuntimeError(f"{self.id} cannot go from {self.state} to {state}")
        self.state = state

    def claim(self, demand: Demand) -> tuple[int, int]:
        """The slots and shared tokens that `demand` would take here; a batch takes all, and no more."""
        slots, shared = min(demand.slots, self.capacity.slots), self.capacity.shared_tokens
        if not shared:
            return slots, 0
        ahead = min(demand.generated + self.capacity.reserve, demand.growth)
        return slots, int(min(demand.tokens + ahead, shared))

    def grow(self, ticket: Ticket, generated: int) -> None:
        """This may take more than there is."""
        ticket.demand = ticket.demand._replace(generated=generated)
        before, (_, ticket.tokens) = ticket.tokens, self.claim(ticket.demand)
        self.tokens += ticket.tokens - before

    def suits(self, demand: Demand) -> bool:
        return self.capacity.address not in demand.unfit

    def has_room(self, demand: Demand) -> bool:
        if not self.suits(demand):
            return False
        if self.exclusive or demand.alone:
            return not self.tickets
        slots, tokens = self.claim(demand)
        shared = self.capacity.shared_tokens or 0
        return self.busy + slots <= self.capacity.slots and self.tokens + tokens <= shared

    def cached_bytes(self, marks: tuple[PrefixMark, ...]) -> int:
        return next((mark.size for mark in reversed(marks) if mark.digest in self.served), 0)

    def admit(self, ticket: Ticket, now: float) -> None:
        ticket.replica, ticket.since = self, now
        ticket.slots, ticket.tokens = self.claim(ticket.demand)
        self.tickets[ticket] = None
        self.busy += ticket.slots
        self.tokens += ticket.tokens
        self.exclusive = ticket.demand.alone
        if ticket.slots:
            self.used_at = now
            if ticket.demand.marks:
                self.served[ticket.demand.marks[-1].digest] = None

    def dismiss(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        ticket.replica = None
        self.busy -= ticket.slots
        self.tokens -= ticket.tokens
        self.exclusive = False


def reserved(replicas: list[Replica]) -> Counter[str]:
    total: Counter[str] = Counter()
    for replica in replicas:
        total.update(charged(replica.shares, replica.deployment.plan.unified))
    return total
