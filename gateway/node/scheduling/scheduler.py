"""The scheduler, which alone changes the pool's state. It takes events and gives commands, with no I/O.

Slots are granted at once. Loads, evictions and deadlines wait for `reconcile`, so a request that gives
one ticket back and takes the next cannot lose its model in between.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from gateway.core.errors import Code, GatewayError
from gateway.core.sender import Priority
from gateway.core.status import State
from gateway.node.scheduling import pause
from gateway.node.scheduling.dispatch import assign, next_grant
from gateway.node.scheduling.entities import Capacity, Deployment, Replica, Ticket
from gateway.node.scheduling.evict import choose_victims, find_room, free_beside, why_no_room
from gateway.node.scheduling.queue import STARVED_SECONDS, FairQueue
from gateway.placement.place import Shares, on_gpus
from gateway.placement.plan import Plan

PATIENCE = 1.0  # seconds that a load waits for a busy model to fall idle before draining it
STABLE_AFTER = 10.0  # a replica that lived this long restarts without delay
LOAD_TRIES = 3  # for a load that is killed from outside


class Commands(Protocol):
    """What the scheduler tells the pool to do. A `launch` leads to one `gone`; none calls back at once."""

    def launch(self, replica: Replica) -> None: ...
    def stop(self, replica: Replica) -> None: ...
    def evicted(self, model: str) -> None: ...
    def grant(self, ticket: Ticket) -> None: ...
    def refuse(self, ticket: Ticket, error: GatewayError) -> None: ...
    def pause(self, ticket: Ticket, reason: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Rules:
    """The config's limits on loaded models and on queues."""

    max_loaded: int | None = None
    queue_size: int = 1024
    queue_seconds: float = 120


class Scheduler:
    def __init__(self, commands: Commands, clock: Callable[[], float], rules: Rules) -> None:
        self._commands = commands
        self._clock = clock
        self.rules = rules
        self.usable: dict[str, int] = {}  # bytes, by device
        self.deployments: dict[str, Deployment] = {}
        self.retired: list[Deployment] = []  # these take no requests: they drain, or are staged
        self.queues: defaultdict[str, FairQueue] = defaultdict(FairQueue)

    @property
    def replicas(self) -> list[Replica]:
        return [replica for each in (*self.deployments.values(), *self.retired) for replica in each.replicas]

    # Events from the configuration.

    def deploy(self, plan: Plan) -> Deployment:
        """Adds a model, or replaces it: the old replicas drain, and waiters go to the new ones."""
        deployment = Deployment.of(plan)
        deployment.preload_due = self._retire(plan.name) or plan.preload
        self.deployments[plan.name] = deployment
        return deployment

    def stage(self, deployment: Deployment) -> bool:
        """Starts one replica beside the model's present ones, for no requests. False if there is no room."""
        if started := self._start_one(deployment):
            self.retired.append(deployment)  # where its memory is counted
        return started

    def promote(self, deployment: Deployment) -> None:
        """Gives a staged deployment the model's requests."""
        self.retired.remove(deployment)
        if old := self.deployments.get(deployment.plan.name):
            deployment.keep_alive = old.keep_alive
        self._retire(deployment.plan.name)
        self.deployments[deployment.plan.name] = deployment

    def lack_of_room(self, plan: Plan) -> GatewayError | None:
        """Why it could not load even in the place of every model that can be made to leave."""
        deployment = Deployment.of(plan)
        return None if self._could_fit(deployment) else self._too_large(deployment)

    def adjust(self, plan: Plan) -> None:
        """Takes a new `keep_alive`, `preload` or `pinned`, which need no new process."""
        deployment = self.deployments[plan.name]
        if plan != deployment.plan:
            deployment.preload_due = plan.preload and not deployment.wanted
            deployment.plan, deployment.keep_alive = plan, plan.keep_alive

    def remove(self, name: str, error: GatewayError) -> None:
        self._retire(name)
        self._refuse_all(name, error)

    def unload(self, name: str) -> None:
        if deployment := self.deployments.get(name):
            self.wind_down(deployment)
            deployment.preload_due &= not deployment.ready_at  # an evicted one no longer waits to return

    # Events from requests.

    def submit(self, ticket: Ticket, ahead: bool = False) -> None:
        """Queues a ticket. `ahead` is for a request that had its turn and lost its backend."""
        ticket.since = self._clock()
        queue = self.queues[ticket.model]
        if not queue and (deployment := self.deployments.get(ticket.model)):
            replica = assign(ticket, deployment.in_state(State.READY), ticket.since)
            if replica is not None:
                self._grant(ticket, replica)
                return
        queue.add(ticket, ahead)
        self._dispatch(ticket.model)
        if not ahead and ticket.replica is None and len(queue) > self._queue_size(ticket.model):
            message = f"the queue of model '{ticket.model}' is full ({self.rules.queue_size} requests)"
            self._refuse(queue.to_shed(ticket), GatewayError(Code.QUEUE_FULL, message, retry_after=1))

    def release(self, ticket: Ticket) -> None:
        """Gives a ticket back, whether it was granted, refused or still waiting."""
        replica = ticket.replica
        if replica is None:
            self.queues[ticket.model].discard(ticket)
        else:
            self._dismiss(replica, ticket)
            deployment = replica.deployment
            deployment.used_at = now = self._clock()
            if ticket.slots:
                deployment.seconds_per_request += (now - ticket.since - deployment.seconds_per_request) / 8
            self._stop_if_drained(replica)
        self._dispatch(ticket.model)

    def spare_slots(self, name: str) -> int | None:
        """Free slots that nobody waits for. A model that is not up has None, and starts once it has room."""
        deployment = self.deployments[name]
        if serving := deployment.in_state(State.READY):
            return sum(each.capacity.slots - each.busy for each in serving) - len(self.queues.get(name, ()))
        deployment.preload_due |= not deployment.wanted
        return None

    def settle(self, ticket: Ticket, prompt: int) -> None:
        """Its prompt has been counted, so it gives back what it had claimed beyond that."""
        if ticket.replica and ticket.demand.growth and prompt < ticket.demand.tokens:
            ticket.demand = ticket.demand._replace(tokens=prompt)
            ticket.replica.grow(ticket, ticket.demand.generated)
            self._dispatch(ticket.model)

    def grow(self, ticket: Ticket, generated: int) -> float:
        """An answer has this many tokens now. Returns at how many it is to report again."""
        replica = ticket.replica
        if replica is None or not replica.capacity.shared_tokens:
            return math.inf
        replica.grow(ticket, generated)
        for each in pause.for_cache(replica):
            self._pause(each, "cache")
        return generated + replica.capacity.reserve // 2

    # Events from backends.

    def ready(self, replica: Replica, capacity: Capacity, taken: Shares | None = None) -> None:
        if replica.state is not State.STARTING:
            return  # told to stop meanwhile
        deployment = replica.deployment
        replica.move(State.READY)
        replica.capacity = capacity
        replica.ready_at = deployment.used_at = self._clock()
        if len(deployment.in_state(State.READY)) == 1:
            deployment.ready_at = replica.ready_at
        deployment.error, deployment.lacked = None, {}
        if taken:
            # It has just been seen to fit, whatever the sums say. Its layouts differ only in their devices.
            sizes = [min(taken.get(name, 0), self.usable.get(name, 0)) for name in replica.shares]
            deployment.layouts = tuple(dict(zip(each, sizes, strict=True)) for each in deployment.layouts)
            replica.shares = taken
        self._dispatch(deployment.plan.name)

    def ran_out(self, replica: Replica) -> bool:
        """Its load ran out of GPU memory. True if the next try can wait for more room than this one had."""
        deployment = replica.deployment
        free = free_beside([each for each in self.replicas if each is not replica], self.usable)
        deployment.lacked = {name: free[name] for name in on_gpus(replica.shares)}
        may_evict = self.queues.get(deployment.plan.name) or deployment.plan.pinned
        if deployment.in_state(State.READY) or (may_evict and self._could_fit(deployment)):
            return True
        deployment.lacked = {}
        return False

    def condemn(self, replica: Replica) -> None:
        """Takes a hung or unreachable replica out of service."""
        if replica.state in (State.READY, State.DRAINING):
            replica.move(State.FAILED)
            self._commands.stop(replica)

    def gone(self, replica: Replica, load_error: GatewayError | None = None, by_chance: bool = False) -> None:
        """The process has ended. `by_chance` marks a failed load that says nothing about the model."""
        now, deployment = self._clock(), replica.deployment
        lived = now - replica.ready_at if replica.ready_at is not None else 0
        replica.shares, replica.ready_at = {}, None
        replica.served.clear()
        for ticket in list(replica.tickets):  # they were for this life, and must not crowd the next
            self._dismiss(replica, ticket)
        if replica.state is State.STOPPING:
            replica.move(State.STOPPED)
            return
        if replica.state is not State.FAILED:
            replica.move(State.FAILED)
        replica.move(State.BACKING_OFF)
        replica.restarts += 1
        replica.failures = 1 if lived > STABLE_AFTER else replica.failures + 1
        doubling = 2 ** min(replica.failures - 1, 10)
        if load_error is None or (by_chance and replica.failures <= LOAD_TRIES):
            # Requests crash backends, so this delay stays short: they wait it out and are served.
            replica.retry_at = now + min(0.1 * (doubling - 1), 2)
            return
        replica.retry_at = now + min(doubling, 60 if deployment.layouts else 4)
        deployment.error = load_error

    # Decisions.

    def reconcile(self, thorough: bool = True) -> None:
        """Brings what runs in line with what should: for all models, or only for those with waiters."""
        now = self._clock()
        self.retired = [each for each in self.retired if each.in_state(State.DRAINING) or each.occupies]
        due = {name: each for name, each in self.deployments.items() if thorough or self.queues.get(name)}
        for name, deployment in due.items():
            self._age(deployment, now)
            self._dispatch(name)
        if thorough:
            self._shed_surplus()
        waiting = [each for name, each in due.items() if self.queues.get(name) or each.insists]
        # Nothing that needs memory overtakes a blocked load, or small models would starve a large one.
        blocked = False
        for deployment in sorted(waiting, key=lambda each: self._turn(each, now)):
            if not (blocked and deployment.layouts) and not self._bring_up(deployment, now):
                blocked = True
        for deployment in due.values():
            if (deployment.wanted or deployment.preload_due) and not (blocked and deployment.layouts):
                while self._start_one(deployment):
                    pass

    def _age(self, deployment: Deployment, now: float) -> None:
        name = deployment.plan.name
        for replica in deployment.in_state(State.BACKING_OFF):
            if replica.retry_at <= now:
                replica.move(State.STOPPED)
        serving, queue = deployment.in_state(State.READY), self.queues.get(name)
        if not queue:
            hopeless = deployment.error and not serving and not deployment.plan.preload
            expired = now - deployment.used_at >= deployment.keep_alive
            if deployment.wanted and deployment.idle and (expired or hopeless):
                self.wind_down(deployment)
        elif deployment.error and not serving and (resting := self._resting(deployment)):
            retry_after = math.ceil(min(replica.retry_at for replica in resting) - now)
            self._refuse_all(name, deployment.error.with_details(retry_after=retry_after))
        # A load has its own deadline, and the answers that a change waits for will end.
        elif serving or not (deployment.in_state(State.STARTING) or self._is_handing_over(name)):
            cutoff = now - self.rules.queue_seconds
            for ticket in list(queue):
                since = max(ticket.since, deployment.ready_at, queue.overtaken_at[ticket.demand.priority])
                if since < cutoff and not ticket.demand.pauses:
                    message = f"model '{name}' had no free slot within {self.rules.queue_seconds:g} s"
                    self._refuse(ticket, GatewayError(Code.MODEL_UNAVAILABLE, message, retry_after=5))
            if deployment.error:
                self._refuse_stranded(deployment, deployment.error)

    def _is_handing_over(self, name: str) -> bool:
        return any(each.plan.name == name and each.occupies for each in self.retired)

    def _refuse_stranded(self, deployment: Deployment, error: GatewayError) -> None:
        """Refuses the requests that only replicas which fail to load would suit."""
        hopeful = [replica for replica in deployment.replicas if replica.state is not State.BACKING_OFF]
        for ticket in list(self.queues[deployment.plan.name]):
            if ticket.demand.unfit and not any(replica.suits(ticket.demand) for replica in hopeful):
                self._refuse(ticket, error)

    def _shed_surplus(self) -> None:
        """For a reload that lowers `max_loaded`."""
        up = [each for each in self.deployments.values() if each.layouts and each.in_state(State.READY)]
        up.sort(key=lambda each: (not each.plan.pinned, each.idle, -each.used_at))
        for surplus in up[self.rules.max_loaded or len(up) :]:
            self._evict(surplus)

    def _evict(self, deployment: Deployment) -> None:
        self.wind_down(deployment)
        deployment.preload_due = deployment.plan.preload  # it returns when there is room
        self._commands.evicted(deployment.plan.name)

    def _resting(self, deployment: Deployment) -> list[Replica]:
        """The replicas that back off, if none is trying."""
        return [] if deployment.in_state(State.STARTING) else deployment.in_state(State.BACKING_OFF)

    def _bring_up(self, deployment: Deployment, now: float) -> bool:
        """Starts a model that has waiters, evicting if need be. False while it waits for room."""
        if deployment.in_state(State.STARTING, State.READY) or self._start_one(deployment):
            return True
        if not deployment.in_state(State.STOPPED):
            return True  # it waits for its own replicas to drain or to rest, not for room
        if not self._could_fit(deployment):
            error, deployment.lacked = self._too_large(deployment), {}
            self._refuse_all(deployment.plan.name, error)
            return True
        since, urgency = self._oldest_waiter(deployment), self._urgency(deployment)
        overdue = self._is_overdue(deployment, now)
        evictable = [
            each
            for each in self.deployments.values()
            if self._may_evict(each, since, urgency, now) and (overdue or self._urgency(each) <= urgency)
        ]
        victims = choose_victims(deployment, self.replicas, evictable, self.usable, self.rules.max_loaded)
        for victim in victims:
            self._evict(victim)
        if urgency is not Priority.LOW:
            for ticket in pause.for_memory(self.replicas):
                self._pause(ticket, "priority")
        return False

    def _urgency(self, deployment: Deployment) -> Priority:
        """The highest priority that uses it or waits for it."""
        running = (ticket for each in deployment.in_state(State.READY) for ticket in each.tickets)
        return max([self.queues[deployment.plan.name].priority, *(each.demand.priority for each in running)])

    def _is_overdue(self, deployment: Deployment, now: float) -> bool:
        """Then it loads in its turn, whatever its priority."""
        queue = self.queues[deployment.plan.name]
        return deployment.insists or any(now - ticket.since > STARVED_SECONDS for ticket in queue)

    def _turn(self, deployment: Deployment, now: float) -> tuple[int, float]:
        urgency = Priority.HIGH if self._is_overdue(deployment, now) else self._urgency(deployment)
        return -urgency, self._oldest_waiter(deployment)

    def _could_fit(self, deployment: Deployment) -> bool:
        """Whether it would, if all models left that can be made to."""
        return find_room(deployment, self._pinned(deployment), self.usable, self.rules.max_loaded) is not None

    def _pinned(self, beside: Deployment) -> list[Replica]:
        others = (each for name, each in self.deployments.items() if name != beside.plan.name)
        pinned = [each for each in others if each.plan.pinned]
        return [replica for each in pinned for replica in each.in_state(State.STARTING, State.READY)]

    def _may_evict(self, deployment: Deployment, since: float, rival: Priority, now: float) -> bool:
        """A busy model yields once it has served those who came before the rival, or waited for its load."""
        serving = deployment.in_state(State.READY)
        if not serving or not deployment.layouts or deployment.plan.pinned:
            return False
        waiters = list(self.queues.get(deployment.plan.name, ()))
        if not waiters and deployment.idle:
            return True
        counting = [ticket for replica in serving for ticket in replica.tickets if not ticket.slots]
        if self._urgency(deployment) < rival and not counting:
            return True
        turn = max(since, deployment.ready_at)
        came_later = all(ticket.demand.arrived > turn for ticket in (*waiters, *counting))
        return came_later and now - since >= PATIENCE

    def _start_one(self, deployment: Deployment) -> bool:
        stopped = deployment.in_state(State.STOPPED)
        if not stopped:
            return False
        rivals = self.replicas if deployment.layouts else []
        shares = find_room(deployment, rivals, self.usable, self.rules.max_loaded)
        if shares is None:
            if deployment.preload_due and not self._could_fit(deployment):
                deployment.error = self._too_large(deployment)
            return False
        if not deployment.wanted:
            deployment.used_at = self._clock()
        deployment.wanted, deployment.preload_due = True, False
        replica = min(stopped, key=lambda each: each.failures)
        replica.move(State.STARTING)
        replica.shares = shares
        self._commands.launch(replica)
        return True

    def _dispatch(self, name: str) -> None:
        queue, deployment = self.queues.get(name), self.deployments.get(name)
        if not queue or deployment is None:
            return
        serving, now = deployment.in_state(State.READY), self._clock()
        while queue and (found := next_grant(queue, serving, now)):
            ticket, replica = found
            queue.take(ticket, now)
            self._grant(ticket, replica)
        if queue and (victim := pause.for_priority(next(queue.in_turn(now)).demand, serving)):
            self._pause(victim, "priority")

    def _pause(self, ticket: Ticket, reason: str) -> None:
        """It keeps what it holds until it is released."""
        ticket.may_pause, ticket.pausing = False, True
        self._commands.pause(ticket, reason)

    def _grant(self, ticket: Ticket, replica: Replica) -> None:
        deployment = replica.deployment
        asked = None if deployment.plan.pinned else ticket.demand.keep_alive
        replica.admit(ticket, self._clock())
        self.queues[ticket.model].began(ticket)
        if ticket.slots or asked is not None:
            deployment.keep_alive = deployment.plan.keep_alive if asked is None else asked
        self._commands.grant(ticket)

    def _dismiss(self, replica: Replica, ticket: Ticket) -> None:
        replica.dismiss(ticket)
        self.queues[ticket.model].ended(ticket, self._clock())

    def wind_down(self, deployment: Deployment) -> None:
        """Stops its replicas, each once its requests have ended."""
        deployment.wanted, deployment.keep_alive, deployment.lacked = False, deployment.plan.keep_alive, {}
        deployment.preload_due = deployment.preload_due and not deployment.occupies
        for replica in deployment.in_state(State.STARTING):
            replica.move(State.STOPPING)
            self._commands.stop(replica)
        for replica in deployment.in_state(State.READY):
            replica.move(State.DRAINING)
            self._stop_if_drained(replica)

    def _stop_if_drained(self, replica: Replica) -> None:
        if replica.state is State.DRAINING and not replica.tickets:
            replica.move(State.STOPPING)
            self._commands.stop(replica)

    def _retire(self, name: str) -> bool:
        deployment = self.deployments.pop(name, None)
        if deployment is None:
            return False
        was_loaded = deployment.wanted
        self.wind_down(deployment)
        self.retired.append(deployment)
        return was_loaded

    def _queue_size(self, name: str) -> int:
        """Until a model is up, its first request waits even where no queue is allowed."""
        deployment = self.deployments.get(name)
        serving = deployment is not None and deployment.in_state(State.READY)
        return self.rules.queue_size if serving else max(self.rules.queue_size, 1)

    def _oldest_waiter(self, deployment: Deployment) -> float:
        """A pinned model that loads by itself comes before all."""
        return min((ticket.demand.arrived for ticket in self.queues[deployment.plan.name]), default=0)

    def _too_large(self, deployment: Deployment) -> GatewayError:
        reason = why_no_room(deployment, self._pinned(deployment), self.usable)
        return GatewayError(Code.MODEL_UNAVAILABLE, f"model '{deployment.plan.name}' {reason}")

    def _refuse(self, ticket: Ticket, error: GatewayError) -> None:
        self.queues[ticket.model].discard(ticket)
        self._commands.refuse(ticket, error)

    def _refuse_all(self, name: str, error: GatewayError) -> None:
        for ticket in list(self.queues.get(name, ())):
            self._refuse(ticket, error)
