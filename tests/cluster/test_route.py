from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.cluster.route import LOAD_BOUND, Candidates, route, seed

KEYS = [seed(b"conversation %d" % number) for number in range(4000)]
MODEL = seed(b"chat")


def nodes(slots, load=None, usable=None, names=None):
    names = names or range(len(slots))
    return Candidates(
        np.array([seed(b"http://10.0.0.%d:8080" % name) for name in names], np.uint64),
        np.array(usable or [True] * len(slots)),
        np.array(slots),
        np.array(load or [0] * len(slots)),
    )


def homes(candidates):
    return [route(key, MODEL, candidates) for key in KEYS]


def test_conversations_spread_evenly():
    shares = Counter(homes(nodes([4] * 10)))
    assert len(shares) == 10 and all(340 < share < 460 for share in shares.values())


def test_fronts_agree_whatever_order_they_found_the_nodes_in():
    assert homes(nodes([4] * 5)) == [4 - row for row in homes(nodes([4] * 5, names=[4, 3, 2, 1, 0]))]


def test_a_new_node_takes_its_share_and_nothing_else_moves():
    pairs = zip(homes(nodes([4] * 9)), homes(nodes([4] * 10)), strict=True)
    moved = [after for before, after in pairs if before != after]
    assert set(moved) == {9} and 340 < len(moved) < 460


def test_a_full_node_is_passed_over_while_others_are_idle():
    assert set(homes(nodes([2, 2, 2], [2, 1, 0]))) == {1, 2}


def test_when_all_are_full_conversations_stay_at_home():
    assert homes(nodes([4, 4, 4], [5, 4, 4])) == homes(nodes([4, 4, 4]))


def test_every_conversation_loads_a_cold_model_on_the_same_node():
    assert len(set(homes(nodes([0] * 10)))) == 1
    assert len({route(KEYS[0], model, nodes([0] * 10)) for model in KEYS[:200]}) == 10


def test_another_node_loads_the_model_only_under_a_long_queue():
    assert set(homes(nodes([4, 0], [5, 0]))) == {0}
    assert set(homes(nodes([4, 0], [6, 0]))) == {1}
    assert set(homes(nodes([4, 0], [6, 4]))) == {0}


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 40), st.booleans()), min_size=1, max_size=12))
def test_a_usable_node_is_always_found(rows):
    slots, load, usable = map(list, zip(*rows, strict=True))
    row = route(KEYS[0], MODEL, nodes(slots, load, usable))
    assert usable[row] if any(usable) else row is None


def test_one_prefix_sent_by_everyone_stays_within_the_bound():
    candidates = nodes([4] * 20)
    for _ in range(400):
        candidates.load[route(KEYS[0], MODEL, candidates)] += 1
    assert candidates.load.max() <= LOAD_BOUND * 20
