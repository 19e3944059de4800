"""The prompt cache's decisions, without a backend."""

import math
import zlib
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.fleet.holders import Holders
from gateway.policy import misses
from gateway.policy.misses import Sketch, Sketches
from gateway.policy.residents import Resident, Residents
from gateway.policy.route import Candidates, to_holder
from gateway.policy.trail import BLOCK_BYTES, Content, Trail, trail_of
from gateway.policy.worth import BUDGET_SHARE, FIRST_BUDGET, Costs, guess_copying

PARTS = st.lists(st.builds(bytes.__mul__, st.sampled_from([b"a", b"b"]), st.integers(1, 3000)), max_size=4)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(PARTS, PARTS, PARTS)
def test_trails_share_their_common_parts_and_never_more_than_their_common_bytes(common, ours, theirs):
    one, other = trail_of(common + ours), trail_of(common + theirs)
    shared = one.shared(other)
    assert sum(map(len, common)) <= shared == other.shared(one)
    assert b"".join(common + ours)[:shared] == b"".join(common + theirs)[:shared]
    assert one.extends(trail_of(common)) == bool(common)


def test_a_long_message_is_shared_up_to_the_block_in_which_it_differs():
    assert trail_of([b"a" * 5000 + b"x"]).shared(trail_of([b"a" * 5000 + b"y"])) == 4 * BLOCK_BYTES


def resident(*parts):
    trail = trail_of(parts)
    return Resident(Content(trail, trail.size, trail.size))


def visit(residents, guest, ram=math.inf):
    displaced = residents.admit(guest, 1, guest.content.trail, ram)
    residents.leave(guest)
    return displaced


@pytest.mark.parametrize(("shared_kv", "displaced"), [(False, ["", "", "a"]), (True, ["", "a", "b"])])
def test_a_newcomer_displaces_the_oldest_or_in_a_shared_cache_everyone(shared_kv, displaced):
    residents, names = Residents(2, shared_kv), {resident(name.encode() * 100): name for name in "abc"}
    assert ["".join(map(names.get, visit(residents, each))) for each in names] == displaced


@pytest.mark.parametrize(("ram", "found"), [(200, [100, 100, 100]), (100, [0, 100, 100]), (0, [0, 0, 100])])
def test_the_displaced_stay_in_ram_while_it_lasts(ram, found):
    residents, guests = Residents(1, False), [resident(name * 100) for name in (b"a", b"b", b"c")]
    for guest in guests:
        visit(residents, guest, ram)
    assert [residents.reusable(each.content.trail) for each in guests] == found


def test_a_conversation_with_the_same_long_opening_overwrites_the_other():
    residents, first = Residents(4, False), resident(b"s" * 300, b"a" * 100)
    visit(residents, first)
    assert visit(residents, resident(b"s" * 300, b"b" * 100)) == [first]
    assert (residents.reusable(first.content.trail), residents.reusable(Trail())) == (300, 0)


def measured(token_seconds, byte_seconds):
    costs = Costs(100_000, guess_copying())
    costs.reading.note(token_seconds * 10**5, 10**5)
    costs.copied(byte_seconds * 10**11, 10**11, 10**6)
    return costs


def test_a_state_is_copied_only_where_reading_is_slower():
    fast_disk, slow_disk = measured(0.0005, 1e-9), measured(0.0005, 1e-8)
    assert fast_disk.worth_saving(5000, 5000) and not slow_disk.worth_saving(5000, 5000)
    assert fast_disk.worth_restoring(5 * 10**8, 2.5) and not slow_disk.worth_restoring(5 * 10**8, 2.5)
    assert not fast_disk.worth_saving(5000, 300) and fast_disk.worth_saving(5000, 300, idle=True)
    assert not fast_disk.worth_saving(100, 100)


@pytest.mark.parametrize(("bytes_a_second", "pays"), [(2e9, True), (3e8, False)])
def test_a_gpu_that_outruns_the_guess_measures_the_disk_when_idle_for_the_next_load_too(bytes_a_second, pays):
    """An 8B Llama that reads 8,000 tokens a second."""
    copying, size = guess_copying(), 130_000 * 30_000
    first, second = Costs(130_000, copying), Costs(130_000, copying)
    first.reading.note(3.75, 30_000)
    assert not first.worth_saving(30_000, 30_000) and first.worth_saving(30_000, 30_000, idle=True)
    first.copied(size / bytes_a_second, size, 30_000)
    assert first.worth_saving(30_000, 30_000, idle=True) == second.worth_restoring(size, 3.75) == pays


def test_endless_new_prompts_spend_only_their_share_on_saves():
    costs, spent = measured(0.0005, 1e-9), 0
    for _ in range(1000):
        costs.worked(2.5)
        if costs.affords(5000, 5000):
            costs.budget -= costs.to_save(5000)
            spent += costs.to_save(5000)
    assert spent == pytest.approx(2500 * BUDGET_SHARE, abs=FIRST_BUDGET + costs.to_save(5000))


def sketch(words, tools=0, options=0):
    """The first word is the system prompt. Each word has 100 tokens."""
    sums = array("I", [zlib.crc32(word.encode()) for word in words.split()])
    return Sketch(tools, options, 1, sums, 100 * len(sums))


@pytest.mark.parametrize(
    ("now", "cached", "reason"),
    [
        (sketch("s u1 a1 u2 a2 u3"), 480, None),
        (sketch("s u1 a1 u2 a2 u3"), 0, "evicted"),
        (sketch("s u1 a1 u2 a2 u3"), 300, misses.PARTLY.reason),
        (sketch("s' u1 a1 u2 a2 u3"), 0, "the system prompt changed"),
        (sketch("s u1 a1 u2 a2 u3", tools=1), 0, "the tools changed"),
        (sketch("s u1 a1 u2 a2 u3", options=1), 0, misses.OPTIONS.reason),
        (sketch("s u1' a1 u2 a2 u3"), 100, "message 2 changed"),
        (sketch("s u1 a1 u2' a2 u3"), 300, "message 4 changed"),
        (sketch("s v1"), 100, "a new conversation"),
        (sketch("s v1 b1 u2"), 100, "a new conversation"),
    ],
)
def test_a_miss_is_put_down_to_the_first_difference(now, cached, reason):
    sketches = Sketches()
    sketches.explain("key", sketch("s u1 a1 u2"), 0)
    assert sketches.explain("another key", now, 0) == misses.NEW
    miss = sketches.explain("key", now, cached)
    assert (miss and miss.reason) == reason


def test_conversations_that_differ_only_in_their_system_prompts_are_kept_apart():
    sketches = Sketches()
    for system in "st":
        sketches.explain("", sketch(f"{system} u1"), 0)
    for system in "st":
        assert sketches.explain("", sketch(f"{system} u1 a1 u2"), 0) == misses.EVICTED


def test_old_sketches_are_forgotten():
    sketches = Sketches()
    for number in range(2 * misses.GENERATION // misses.SKETCH_WEIGHT):
        sketches.explain("", sketch(f"s {number}"), 0)
    assert [sketches.explain("", sketch(f"s {each}"), 0) for each in (0, number)] == [
        misses.NEW,
        misses.EVICTED,
    ]


def test_holders_follow_the_reports():
    holders = Holders()
    holders.record(0, "a:2000 b:3000 b:3000 nonsense")
    holders.record(1, "a:2500")
    assert holders.of(0xA) == {0: 2000, 1: 2500}
    holders.record(0, "c:1")
    holders.record(1, "")
    assert not holders.of(0xA) and not holders.of(0xB)


@pytest.mark.parametrize(
    ("slots", "load", "held", "chosen"),
    [
        ([4, 0, 4], [0, 0, 0], {1: 2000}, 1),
        ([4, 0, 4], [0, 0, 0], {1: 9000, 2: 2000}, 1),
        ([4, 0, 4], [0, 0, 0], {1: 2000, 2: 1900}, 2),
        ([4, 0, 4], [0, 0, 4], {2: 2000}, None),
        ([4, 0, 4], [0, 8, 0], {1: 2000}, None),
        ([4, 0, 4], [6, 0, 6], {0: 2000}, None),
    ],
    ids=["not loaded", "longer", "nearly as long and loaded", "full", "long queue", "time for another node"],
)
def test_a_conversation_goes_to_its_state_unless_that_node_is_overloaded(slots, load, held, chosen):
    nodes = Candidates(np.arange(3, dtype=np.uint64), np.ones(3, bool), np.array(slots), np.array(load))
    assert to_holder(7, 8, nodes, held) == chosen
