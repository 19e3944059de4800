from tests.chaos.soak import soak


def test_a_short_soak_loses_nothing(fetched):
    report = soak(seed=1, seconds=15, between_faults=1.5, stall=8)
    assert not report.failures, str(report)
    assert report.visits["valid"] and report.recoveries["backend_restarts"]
