"""The prompt cache's decisions, without a backend."""

import zlib
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.cluster.cache_index import CacheIndex
from gateway.cluster.route import Candidates, to_holder
from gateway.promptcache import misses
from gateway.promptcache.costs import BUDGET_SHARE, FIRST_BUDGET, CostModel, guess_copying
from gateway.promptcache.folder import StateLabel
from gateway.promptcache.hashes import BLOCK_BYTES, PrefixHashes, SlotContent, TextPrefixHashes, prefix_hashes
from gateway.promptcache.memory import MemoryTier
from gateway.promptcache.misses import MissExplainer, RequestOutline
from gateway.promptcache.slots import Prompt, Slot, choose, must_clear

PARTS = st.lists(st.builds(bytes.__mul__, st.sampled_from([b"a", b"b"]), st.integers(1, 3000)), max_size=4)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(PARTS, PARTS, PARTS)
def test_trails_share_their_common_parts_and_never_more_than_their_common_bytes(common, ours, theirs):
    one, other = prefix_hashes(common + ours), prefix_hashes(common + theirs)
    shared = one.shared(other)
    assert sum(map(len, common)) <= shared == other.shared(one)
    assert b"".join(common + ours)[:shared] == b"".join(common + theirs)[:shared]
    assert one.extends(prefix_hashes(common)) == bool(common)


def test_a_long_message_is_shared_up_to_the_block_in_which_it_differs():
    assert prefix_hashes([b"a" * 5000 + b"x"]).shared(prefix_hashes([b"a" * 5000 + b"y"])) == 4 * BLOCK_BYTES


def test_a_raw_prompt_that_goes_on_from_the_middle_of_a_block_extends_the_other():
    before = PrefixHashes(*TextPrefixHashes.of(b"a" * 1500))
    assert TextPrefixHashes.of(b"a" * 1500 + b"more").extends(before)
    assert TextPrefixHashes.of(b"a" * 1499 + b"more").shared(before) == BLOCK_BYTES


def slots_with(*texts):
    """Each is an owner's letter and the parts of a prompt, of 1,000 tokens each. The oldest comes first."""
    slots = [Slot(at, used=at) for at in range(len(texts))]
    for slot, text in zip(slots, texts, strict=True):
        if text:
            slot.prompt, slot.owners = prompt(text), {text[0]}
            slot.content = SlotContent(slot.prompt.hashes, *[1000 * len(text[1:])] * 2)
    return slots


def prompt(text, **more):
    return Prompt(text[0], hashes=prefix_hashes(letter.encode() * 100 for letter in text[1:]), **more)


@pytest.mark.parametrize(
    ("held", "asked", "clearing", "chosen"),
    [
        (["Axy", "Axz", ""], prompt("Axyw"), False, 0),
        (["Bxy", "", "Aq"], prompt("Axyw"), False, 1),
        (["Bxy", "Ap", "Aq"], prompt("Axyw"), False, 1),
        (["Ap", "Aq", "Bxy", ""], prompt("Axyw"), True, 1),
        (["Axy", "Bq"], prompt("Axyw", wanted_slot=1), False, 1),
    ],
    ids=["longest", "never another's", "its owner's oldest", "its owner's latest", "the client's"],
)
def test_the_slot_that_a_prompt_gets(held, asked, clearing, chosen):
    assert choose(slots_with(*held), asked, 3000, clearing).id == chosen


def test_a_shared_cache_is_cleared_when_that_holds_nobody_up_or_room_is_short():
    slots = slots_with("Axy", "Bz")
    assert must_clear(slots, 1000, 64000) and not must_clear(slots, 1000, None)
    slots[0].busy = True
    assert must_clear(slots, 1000, 8000) and not must_clear(slots, 1000, 64000)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 60)), max_size=20))
def test_memory_stays_within_its_limit_and_a_flood_spares_a_modest_key(saves):
    memory = MemoryTier(lambda: 200)
    for key, size in [("modest", 20), *saves]:
        with memory.writing(size) as file:
            memory.keep(file, StateLabel("", "", key, 0, SlotContent(), 0, size, 0))
        assert memory.used <= 200
    assert memory.remove(lambda label: label.key == "modest") == 1
    memory.remove(lambda _: True)


def rates():
    return {"disk": guess_copying(), "memory": guess_copying()}


def pays_to_restore(costs, size, reading):
    return costs.pays_to_restore("disk", StateLabel("", "", "", 0, SlotContent(), reading, size, 0), 1)


def measured(token_seconds, byte_seconds):
    costs = CostModel(100_000, rates())
    costs.reading.note(token_seconds * 10**5, 10**5)
    costs.copied("disk", byte_seconds * 10**11, 10**11, 10**6)
    return costs


def test_a_state_is_copied_only_where_reading_is_slower():
    fast_disk, slow_disk = measured(0.0005, 1e-9), measured(0.0005, 1e-8)
    assert fast_disk.worth_saving(5000, 5000) and not slow_disk.worth_saving(5000, 5000)
    assert pays_to_restore(fast_disk, 5 * 10**8, 2.5) and not pays_to_restore(slow_disk, 5 * 10**8, 2.5)
    assert not fast_disk.worth_saving(5000, 300) and fast_disk.worth_saving(5000, 300, idle=True)
    assert not fast_disk.worth_saving(100, 100)


@pytest.mark.parametrize(("bytes_a_second", "pays"), [(2e9, True), (3e8, False)])
def test_a_gpu_that_outruns_the_guess_measures_the_disk_when_idle_for_the_next_load_too(bytes_a_second, pays):
    """An 8B Llama that reads 8,000 tokens a second."""
    copying, size = rates(), 130_000 * 30_000
    first, second = CostModel(130_000, copying), CostModel(130_000, copying)
    first.reading.note(3.75, 30_000)
    assert not first.worth_saving(30_000, 30_000) and first.worth_saving(30_000, 30_000, idle=True)
    first.copied("disk", size / bytes_a_second, size, 30_000)
    assert first.worth_saving(30_000, 30_000, idle=True) == pays_to_restore(second, size, 3.75) == pays


def test_endless_new_prompts_spend_only_their_share_on_saves():
    costs, spent = measured(0.0005, 1e-9), 0
    for _ in range(1000):
        costs.worked(2.5)
        if costs.pays_to_displace("disk", 5000, 5000):
            costs.budget -= costs.to_save(5000)
            spent += costs.to_save(5000)
    assert spent == pytest.approx(2500 * BUDGET_SHARE, abs=FIRST_BUDGET + costs.to_save(5000))


def sketch(words, tools=0, options=0):
    """The first word is the system prompt. Each word has 100 tokens."""
    sums = array("I", [zlib.crc32(word.encode()) for word in words.split()])
    return RequestOutline(tools, options, 1, sums, 100 * len(sums))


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
    sketches = MissExplainer()
    sketches.explain("key", sketch("s u1 a1 u2"), 0)
    assert sketches.explain("another key", now, 0) == misses.NEW
    miss = sketches.explain("key", now, cached)
    assert (miss and miss.reason) == reason


def test_conversations_that_differ_only_in_their_system_prompts_are_kept_apart():
    sketches = MissExplainer()
    for system in "st":
        sketches.explain("", sketch(f"{system} u1"), 0)
    for system in "st":
        assert sketches.explain("", sketch(f"{system} u1 a1 u2"), 0) == misses.EVICTED


def test_old_sketches_are_forgotten():
    sketches = MissExplainer()
    for number in range(2 * misses.GENERATION // misses.OUTLINE_WEIGHT):
        sketches.explain("", sketch(f"s {number}"), 0)
    assert [sketches.explain("", sketch(f"s {each}"), 0) for each in (0, number)] == [
        misses.NEW,
        misses.EVICTED,
    ]


def test_holders_follow_the_reports():
    holders = CacheIndex()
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
