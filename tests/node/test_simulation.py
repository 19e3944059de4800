"""The scheduler under thousands of seeded orders of request, cancel, load, crash, evict and reload."""

import random
from collections import Counter

import pytest

from gateway.core.errors import Code, GatewayError
from gateway.core.status import State
from gateway.fleet.demand import Demand
from gateway.fleet.prefix import marks
from gateway.node.scheduling.entities import Capacity, Ticket, reserved
from gateway.node.scheduling.scheduler import Rules, Scheduler
from gateway.placement.plan import Plan

NAMES = "abcd"
DEVICES = {"gpu0": 10, "gpu1": 8}
FAILURE = GatewayError(Code.MODEL_UNAVAILABLE, "failed")


def layouts(need):
    """On either device, or else over both."""
    if need <= max(DEVICES.values()):
        return tuple({name: need} for name in DEVICES)
    return ({name: need * size // sum(DEVICES.values()) for name, size in DEVICES.items()},)


class World:
    """Plays the pool and its processes, keeping books of its own to hold the scheduler to."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.max_loaded = self.random.choice([1, 2, None])
        self.scheduler = Scheduler(self, lambda: self.now, Rules(self.max_loaded, 6, 10_000))
        self.scheduler.usable = DEVICES
        self.processes = {}  # replica: "loading", "up" or "stopping"
        self.waiting, self.held, self.refused = [], {}, []
        self.bereft = []  # tickets whose backend died, which are still to be given back
        for name in NAMES:
            self.deploy(name)

    def launch(self, replica):
        assert replica not in self.processes
        self.processes[replica] = "loading"

    def stop(self, replica):
        assert replica.state is State.FAILED or replica not in self.held.values(), "stopped while serving"
        self.processes[replica] = "stopping"

    def evicted(self, model):
        pass

    def grant(self, ticket):
        assert self.processes[ticket.replica] == "up" and ticket.replica.deployment.plan.name == ticket.model
        self.waiting.remove(ticket)
        self.held[ticket] = ticket.replica

    def refuse(self, ticket, error):
        self.waiting.remove(ticket)
        self.refused.append(error)

    def deploy(self, name):
        pick = self.random.choice
        self.scheduler.deploy(Plan(name, pick([1, 2]), pick([0, 5]), False, layouts(pick([3, 6, 9, 14]))))

    def request(self):
        pick = self.random.choice
        name = pick(list(self.scheduler.deployments))
        prefix = marks([pick([b"x", b"y"]) * 4000])
        demand = Demand(
            self.now, pick("kl"), pick([0, 1, 1, 3]), pick([10, 70]), prefix, self.random.random() < 0.1
        )
        self.waiting.append(ticket := Ticket(name, demand))
        self.scheduler.submit(ticket, ahead=self.random.random() < 0.1)

    def release(self, ticket):
        self.held.pop(ticket, None)
        self.waiting = [each for each in self.waiting if each is not ticket]
        self.bereft = [each for each in self.bereft if each is not ticket]
        self.scheduler.release(ticket)

    def advance(self, replica):
        if self.processes[replica] == "loading":
            self.processes[replica] = "up"
            self.scheduler.ready(replica, Capacity(2, 100 if replica.deployment.plan.name == "a" else None))
        elif self.processes[replica] == "stopping":
            self.crash(replica)

    def crash(self, replica):
        loading = self.processes.pop(replica) == "loading"
        self.bereft += [ticket for ticket in self.held if self.held[ticket] is replica]
        self.held = {ticket: on for ticket, on in self.held.items() if on is not replica}
        self.scheduler.gone(replica, FAILURE if loading else None, self.random.random() < 0.5)

    def step(self):
        pick, action = self.random.choice, self.random.randrange(20)
        self.now += pick([0.001, 0.1, 1])
        if action < 5:
            self.request()
        elif action < 9 and (tickets := [*self.held, *self.held, *self.waiting, *self.bereft]):
            self.release(pick(tickets))
        elif action < 13 and self.processes:
            self.advance(pick(list(self.processes)))
        elif action == 13 and self.processes:
            pick([self.crash, self.scheduler.condemn])(pick(list(self.processes)))
        elif action == 14:
            pick([self.deploy, self.scheduler.unload])(pick(NAMES))
        elif action == 15:
            self.scheduler.remove(pick(NAMES[1:]), FAILURE)
        else:
            self.scheduler.reconcile(thorough=action % 2)

    def check(self):
        assert all(size <= DEVICES[name] for name, size in reserved(list(self.processes)).items())
        assert len({replica.deployment for replica in self.processes}) <= (self.max_loaded or 99)
        on = Counter(self.held.values())
        for replica in on:
            tickets = [ticket for ticket in self.held if self.held[ticket] is replica]
            assert sum(min(ticket.demand.slots, 2) for ticket in tickets) <= 2
            assert (
                replica.deployment.plan.name != "a" or sum(ticket.demand.tokens for ticket in tickets) <= 100
            )
            assert len(tickets) == 1 or not any(ticket.demand.alone for ticket in tickets)

    def settle(self):
        """With no more faults, everything that waits is served, and then everything unloads."""
        for _ in range(400):
            self.now += 1
            for ticket in (*self.held, *self.bereft):
                self.release(ticket)
            for replica in list(self.processes):
                self.advance(replica)
            self.scheduler.reconcile()
            self.check()
            if not (self.waiting or self.held or self.processes):
                break


@pytest.mark.parametrize("batch", range(4))
def test_no_order_of_events_leaks_a_slot_a_process_or_a_waiter(batch):
    for seed in range(batch * 750, (batch + 1) * 750):
        world = World(seed)
        for _ in range(80):
            world.step()
            world.check()
        world.settle()
        scheduler = world.scheduler
        assert not (world.waiting or world.held or world.processes), seed
        assert not any(r.busy or r.tokens or r.tickets or r.shares for r in scheduler.replicas), seed
        assert not any(queue or +queue._running for queue in scheduler.queues.values()), seed
        scheduler.reconcile()
        assert not scheduler.retired, seed


def quiet_world(max_loaded, *plans):
    world = World(0)
    world.max_loaded = max_loaded
    world.scheduler = Scheduler(world, lambda: world.now, Rules(max_loaded))
    world.scheduler.usable = DEVICES
    for plan in plans:
        world.scheduler.deploy(plan)
    return world


def submit(world, name, key="k", **demand):
    world.now += 0.01
    world.waiting.append(ticket := Ticket(name, Demand(world.now, key, **demand)))
    world.scheduler.submit(ticket)
    return ticket


def turn(world):
    for _ in range(3):
        world.scheduler.reconcile()
        for replica in list(world.processes):
            world.advance(replica)


def plan(name, need=3, replicas=1, **more):
    return Plan(name, replicas, layouts=layouts(need), **more)


def test_a_model_that_is_never_idle_does_not_starve_another():
    world = quiet_world(1, plan("b"), plan("c"))
    submit(world, "b")
    turn(world)
    rival = submit(world, "c")
    for _ in range(10):
        world.now += 0.5
        submit(world, "b")
        world.release(next(iter(world.held), world.waiting[-1]))
        turn(world)
        if rival in world.held:
            return
    pytest.fail("the rival was never served")


def test_the_least_recently_used_model_is_evicted_and_no_other():
    world = quiet_world(None, plan("b", 7), plan("c", 7), plan("d", 7))
    for name in "bcbd":
        ticket = submit(world, name)
        turn(world)
        world.release(ticket)
    assert {replica.deployment.plan.name for replica in world.processes} == {"b", "d"}


def test_replicas_spread_and_a_large_model_splits_or_is_refused_with_numbers():
    world = quiet_world(None, plan("b", replicas=2), plan("c", 14), plan("d", 2**31))
    ticket = submit(world, "b")
    turn(world)
    assert [list(replica.shares) for replica in world.processes] == [["gpu0"], ["gpu1"]]
    world.release(ticket)
    ticket = submit(world, "c")
    turn(world)
    assert ticket.replica.shares == {"gpu0": 7, "gpu1": 6}
    submit(world, "d")
    turn(world)
    assert "needs about 2.0 GiB" in world.refused[0].message


def test_a_key_with_a_long_queue_does_not_delay_another():
    world = quiet_world(None, plan("b"))
    flood = [submit(world, "b", "flood") for _ in range(20)]
    turn(world)
    modest = submit(world, "b", "modest")
    world.release(flood[0])
    assert modest in world.held


@pytest.mark.parametrize(("size", "waits"), [(40_000, True), (40, False)])
def test_a_conversation_waits_for_its_cache_only_when_that_pays(size, waits):
    world = quiet_world(None, plan("b", replicas=2))
    first = submit(world, "b", marks=marks([b"x" * size]), slots=2)
    turn(world)
    home = first.replica
    second = submit(world, "b", marks=marks([b"x" * size, b"more"]))
    assert (second.replica is None) == waits
    world.release(first)
    assert (second.replica is home) == waits


def test_lowering_max_loaded_evicts_at_once():
    world = quiet_world(None, plan("b"), plan("c"))
    for name in "bc":
        ticket = submit(world, name)
        turn(world)
        world.release(ticket)
    world.scheduler.rules = Rules(1)
    turn(world)
    assert [replica.deployment.plan.name for replica in world.processes] == ["c"]


def use(world, name):
    ticket = submit(world, name)
    turn(world)
    world.release(ticket)
    return {replica.deployment.plan.name for replica in world.processes}


def test_an_evicted_preload_returns_when_there_is_room_and_an_unloaded_one_does_not():
    world = quiet_world(1, plan("b", preload=True), plan("c"))
    turn(world)
    assert use(world, "c") == {"c"}
    for name, left in (("c", ["b/0"]), ("b", [])):
        world.scheduler.unload(name)
        turn(world)
        assert [replica.id for replica in world.processes] == left


def test_a_pinned_model_takes_its_room_and_keeps_it():
    world = quiet_world(1, plan("c"))
    assert use(world, "c") == {"c"}
    world.scheduler.deploy(plan("b", preload=True, pinned=True))
    turn(world)
    assert use(world, "c") == {"b"}
    assert "pinned models (b) fill `max_loaded`" in world.refused[0].message
