from tests.chaos.neighbour import soak_with_neighbour
from tests.chaos.soak import soak


def test_a_short_soak_loses_nothing(fetched):
    report = soak(seed=1, seconds=15, between_faults=1.5, stall=8)
    assert not report.failures, str(report)
    assert report.visits["valid"] and report.recoveries["backend_restarts"]


def test_a_hostile_neighbour_fails_nobody_else(fetched):
    report = soak_with_neighbour(seconds=5, timed=False)
    assert not report.failures, str(report)
    assert report.hostile
