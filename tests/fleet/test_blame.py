import signal

import pytest

from gateway.core.bucket import Bucket
from gateway.fleet.blame import Cause, Fault, Quarantine, cause_of_exit


def test_sharing_a_failed_backend_leads_to_isolation_but_never_to_quarantine():
    suspects = Quarantine(lambda: 60, lambda: 0)
    alone = []
    for _ in range(4):
        assert not suspects.record(b"r", Fault(Cause.CRASH, False, ""))
        alone.append(suspects.must_run_alone(b"r"))
    assert alone == [False, True, True, True]
    suspects.acquit(b"r")
    assert not suspects


@pytest.mark.parametrize(("cause", "needed"), [(Cause.CRASH, 2), (Cause.STALL, 2), (Cause.LOST, 3)])
def test_failing_alone_convicts_for_a_bounded_time(cause, needed):
    now = [0]
    suspects = Quarantine(lambda: 60, lambda: now[0])
    verdicts = [suspects.record(b"r", Fault(cause, True, "")) for _ in range(needed)]
    assert verdicts == [False] * (needed - 1) + [True]
    assert suspects.is_quarantined(b"r") and not suspects.is_quarantined(b"other")
    now[0] = 61
    assert not suspects.is_quarantined(b"r")


def test_a_kill_from_outside_blames_nobody():
    suspects = Quarantine(lambda: 60, lambda: 0)
    for status in (-signal.SIGKILL, -signal.SIGTERM, 0, 137):
        suspects.record(b"r", Fault(cause_of_exit(status), True, ""))
    assert not suspects
    assert {cause_of_exit(status) for status in (-signal.SIGABRT, -signal.SIGSEGV, 1, 134)} == {Cause.CRASH}


def test_a_bucket_allows_its_size_at_once_and_then_its_rate():
    bucket = Bucket(2, 0.5)
    assert [bucket.take(now) for now in (0, 0, 0, 1, 2, 2)] == [0, 0, 2, 1, 0, 2]


def test_a_stall_of_someone_elses_server_takes_three_failures():
    suspects, fault = Quarantine(lambda: 60, lambda: 0), Fault(Cause.STALL, True, "", seen=False)
    assert [suspects.record(b"r", fault) for _ in range(3)] == [False, False, True]
