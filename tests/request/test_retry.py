import pytest

from gateway.request.leasing.retry import FRONT, NODE, Action, Failure, decide

BROKEN, BAD, DECLINED, THERE = Failure.BROKEN, Failure.BAD_OUTPUT, Failure.DECLINED, Failure.FAILED_THERE


@pytest.mark.parametrize(
    ("table", "failures", "before_output", "after_output"),
    [
        (NODE, [BROKEN] * 5, Action.RETRY, Action.RESUME),
        (NODE, [BROKEN] * 6, Action.GIVE_UP, Action.GIVE_UP),
        (NODE, [Failure.UNREACHED] * 15 + [BROKEN], Action.RETRY, Action.RESUME),
        (NODE, [BAD] * 2, Action.RETRY, Action.GIVE_UP),
        (NODE, [BAD] * 3, Action.GIVE_UP, Action.GIVE_UP),
        (NODE, [DECLINED], Action.GIVE_UP, Action.GIVE_UP),
        (FRONT, [BROKEN, DECLINED, DECLINED], Action.RETRY, Action.RESUME),
        (FRONT, [THERE, BROKEN], Action.GIVE_UP, Action.GIVE_UP),
        (FRONT, [BAD], Action.GIVE_UP, Action.GIVE_UP),
        (FRONT, [Failure.REFUSED], Action.GIVE_UP, Action.GIVE_UP),
    ],
)
def test_what_follows_a_failure(table, failures, before_output, after_output):
    assert [decide(table, failures, began) for began in (False, True)] == [before_output, after_output]
