"""Priorities and a shared cache, on the scheduler alone."""

import random

import pytest

from gateway.core.sender import Priority
from gateway.fleet.demand import Demand
from gateway.node.scheduling.entities import Capacity, Ticket
from gateway.node.scheduling.pause import MAX_PAUSES
from gateway.node.scheduling.queue import STARVED_SECONDS
from gateway.node.scheduling.scheduler import Rules, Scheduler
from gateway.placement.plan import Plan

LOW, NORMAL, HIGH = Priority


class Box:
    """One loaded model. It notes the scheduler's commands."""

    def __init__(self, capacity, rules=None):
        self.now, self.running, self.paused, self.refused = 0, [], [], []
        self.scheduler = Scheduler(self, lambda: self.now, rules or Rules())
        self.scheduler.usable, self.launched, self.stopped = {"GPU": 1}, [], []
        (self.replica,) = self.scheduler.deploy(Plan("m", preload=True, layouts=({"GPU": 1},))).replicas
        self.scheduler.reconcile()
        self.scheduler.ready(self.replica, capacity)

    def launch(self, replica):
        self.launched.append(replica)

    def stop(self, replica):
        self.stopped.append(replica)

    def evicted(self, model):
        pass

    def grant(self, ticket):
        ticket.may_pause = bool(ticket.demand.growth)
        self.running.append(ticket)

    def pause(self, ticket, reason):
        self.paused.append(ticket)

    def refuse(self, ticket, error):
        self.refused.append(ticket)

    def submit(self, priority=NORMAL, model="m", **fields):
        self.now += 0.001
        ticket = Ticket(model, Demand(self.now, priority=priority, **{"growth": 1000} | fields))
        self.scheduler.submit(ticket)
        return ticket

    def end(self, ticket):
        self.running.remove(ticket)
        self.scheduler.release(ticket)

    def give_way(self):
        """As the pipeline does. Returns the new ticket."""
        old = self.paused.pop(0)
        ticket = Ticket("m", old.demand._replace(pauses=old.demand.pauses + 1))
        self.scheduler.submit(ticket, ahead=True)
        self.end(old)
        return ticket


def test_a_higher_priority_goes_first_and_keys_take_turns_within_one():
    box = Box(Capacity(1))
    box.submit()
    waiting = [
        box.submit(*each[:1], key=each[1])
        for each in ((LOW, "a"), (NORMAL, "a"), (NORMAL, "a"), (NORMAL, "b"), (HIGH, "a"))
    ]
    order = []
    for _ in waiting:
        box.end(box.running[0])
        order.append(waiting.index(box.running[0]))
    assert order == [4, 1, 3, 2, 0]


def test_the_youngest_low_answer_gives_way_and_waits_past_the_queues_deadline():
    box = Box(Capacity(3), Rules(queue_size=1))
    _, younger, _ = box.submit(LOW), box.submit(LOW), box.submit(NORMAL)
    urgent = box.submit(HIGH)
    assert box.paused == [younger]
    again = box.give_way()
    assert urgent in box.running and not box.paused
    newcomer = box.submit(LOW)
    box.now += 1000
    box.scheduler.reconcile()
    box.end(urgent)
    assert again in box.running and box.refused == [newcomer]


@pytest.mark.parametrize("held", [{"priority": NORMAL}, {"growth": 0}, {"pauses": MAX_PAUSES}])
def test_some_answers_keep_their_slot(held):
    box = Box(Capacity(1))
    box.submit(**{"priority": LOW} | held)
    box.submit(HIGH)
    assert not box.paused


def test_a_low_request_is_not_starved_by_an_endless_queue_of_others():
    box = Box(Capacity(1))
    box.submit(HIGH)
    low = box.submit(LOW)
    while low not in box.running:
        box.submit(HIGH)
        box.now += 1
        box.end(box.running[0])
        assert box.now < STARVED_SECONDS + 3
    box.submit(HIGH)
    assert box.now > STARVED_SECONDS and not box.paused


def test_a_low_answer_gives_way_to_a_load_and_its_model_returns_afterwards():
    box = Box(Capacity(1))
    (other,) = box.scheduler.deploy(Plan("other", layouts=({"GPU": 1},))).replicas
    box.submit(LOW)
    urgent = box.submit(HIGH, "other")
    box.scheduler.reconcile()
    box.give_way()
    box.scheduler.gone(box.stopped.pop())
    box.scheduler.reconcile()
    assert box.launched[-1] is other
    box.scheduler.ready(other, Capacity(1))
    box.now += 5
    box.scheduler.reconcile()
    assert (box.running, other.state) == ([urgent], "ready")
    box.end(urgent)
    box.scheduler.reconcile()
    assert box.stopped == [other]


@pytest.mark.parametrize("seed", range(20))
def test_answers_of_any_length_all_end_and_never_overfill_a_shared_cache(seed):
    draw, box, size = random.Random(seed), Box(Capacity(4, 512)), 512
    lengths, generated, due = {}, {}, {}
    for _ in range(12):
        prompt = draw.randrange(1, 300)
        ticket = box.submit(draw.choice(list(Priority)), tokens=prompt, growth=32_000)
        lengths[ticket.demand.arrived] = draw.randrange(1, size - prompt)
    while box.running:
        for ticket in list(box.running):
            name = ticket.demand.arrived
            generated[name] = generated.get(name, 0) + 1
            if generated[name] >= due.get(ticket, 0):
                due[ticket] = box.scheduler.grow(ticket, generated[name])
        assert sum(each.demand.tokens + generated[each.demand.arrived] for each in box.running) <= size
        for ticket in [
            each for each in box.running if generated[each.demand.arrived] == lengths[each.demand.arrived]
        ]:
            box.paused = [each for each in box.paused if each is not ticket]
            box.end(ticket)
        while box.paused:
            box.give_way()
    assert generated == lengths and not box.refused


@pytest.mark.parametrize("seconds", [1, 20])
def test_no_low_request_times_out_under_a_flood_of_high_ones_which_keep_most_of_the_time(seconds):
    box, served = Box(Capacity(1)), []
    box.submit(HIGH), box.submit(HIGH)
    for _ in range(8):
        box.submit(LOW)
    while served.count(LOW) < 8:
        box.now += seconds
        box.scheduler.reconcile()
        served.append((running := box.running[0]).demand.priority)
        box.end(running)
        if served[-1] is HIGH:
            box.submit(HIGH)
        assert not box.refused and box.now < STARVED_SECONDS + 8 * 5 * seconds
    assert served.count(HIGH) >= 2 * served.count(LOW)


@pytest.mark.parametrize("reason", ["priority", "cache"])
def test_a_seeded_answer_is_paused_last(reason):
    box = Box(Capacity(2, 512))
    older, seeded = box.submit(LOW), box.submit(LOW, seeded=True)
    box.submit(HIGH) if reason == "priority" else box.scheduler.grow(seeded, 300)
    assert box.paused == [older]
