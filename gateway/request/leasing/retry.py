"""What follows a failure: its cause and the request's progress go in, and an action comes out."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gateway.core.errors import Code


class Failure(Enum):
    UNREACHED = auto()  # the request was not sent
    BROKEN = auto()  # the connection was cut, or stalled
    DECLINED = auto()  # the answer was that it cannot be served there now
    FAILED_THERE = auto()  # the answer was that a backend failed
    CROWDED = auto()  # a shared cache was full all the same
    BAD_OUTPUT = auto()  # the answer broke its constraint
    REFUSED = auto()  # any other error, which every backend would give


class Action(Enum):
    START = auto()  # the first attempt
    RETRY = auto()  # from the beginning
    RESUME = auto()  # from what the client has had
    CONTINUE = auto()  # after a pause, from all that was generated
    GIVE_UP = auto()


class Row(NamedTuple):
    failures: set[Failure]  # which count together
    tries: int
    before_output: Action = Action.RETRY
    after_output: Action = Action.RESUME


Table = Sequence[Row]

NODE: Table = (
    Row({Failure.UNREACHED}, tries=16),
    Row({Failure.BROKEN}, tries=6),  # enough to outlast a neighbour that crashes backends until quarantined
    Row({Failure.CROWDED}, tries=4),
    Row({Failure.BAD_OUTPUT}, tries=3, after_output=Action.GIVE_UP),
)
FRONT: Table = (
    Row({Failure.UNREACHED}, tries=16),
    Row({Failure.DECLINED}, tries=16),
    Row({Failure.BROKEN, Failure.FAILED_THERE}, tries=2),  # each node has retried already
)

_BY_CODE = {
    Code.MODEL_UNAVAILABLE: Failure.DECLINED,
    Code.MODEL_NOT_FOUND: Failure.DECLINED,
    Code.QUEUE_FULL: Failure.DECLINED,
    Code.BACKEND_FAILED: Failure.FAILED_THERE,
    Code.BACKEND_STALLED: Failure.FAILED_THERE,
}


def failure_of(code: Code) -> Failure:
    """For an error that a backend answered with."""
    return _BY_CODE.get(code, Failure.REFUSED)


def decide(table: Table, failures: Sequence[Failure], output_began: bool) -> Action:
    """What follows the last of a request's `failures`."""
    for row in table:
        if failures[-1] in row.failures and sum(each in row.failures for each in failures) < row.tries:
            return row.after_output if output_began else row.before_output
    return Action.GIVE_UP
