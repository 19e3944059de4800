"""What follows a failure: its cause and the request's progress go in, and an action comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gateway.core.errors import Code, GatewayError
from gateway.fleet.demand import Demand


class Failure(Enum):
    """Why an attempt did not finish."""

    PAUSED = auto()  # the fleet took its slot back, which counts against nothing
    UNREACHED = auto()  # the request was not sent, or a server of OpenAI's API failed and has a peer
    BROKEN = auto()  # the connection was cut, or stalled
    DECLINED = auto()  # the answer was that it cannot be served there now
    FAILED_THERE = auto()  # the answer was that a backend failed
    CROWDED = auto()  # a shared cache was full all the same
    BAD_OUTPUT = auto()  # the answer broke its constraint
    REFUSED = auto()  # any other error, which every backend would give


class Action(Enum):
    """How the next attempt begins."""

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


class Policy(NamedTuple):
    """A table, and the budget that all retries share."""

    table: Table
    spend: Callable[[], bool]  # takes one retry from the budget, if there is one

    def decide(self, failures: Sequence[Failure], output_began: bool) -> Action:
        action = decide(self.table, failures, output_began)
        return action if action is not Action.GIVE_UP and self.spend() else Action.GIVE_UP


class Setback(Exception):
    """An attempt did not finish. `error` is what the client gets if no other follows."""

    def __init__(self, failure: Failure, address: str, error: GatewayError | None = None) -> None:
        self.failure, self.address, self.error = failure, address, error


@dataclass(slots=True)
class Tries:
    """The attempts that some work has had, and what the next one needs."""

    demand: Demand
    ahead: bool = False  # it has had its turn in the queue
    action: Action = Action.START
    failures: list[Failure] = field(default_factory=list)
    refusals: dict[str, GatewayError] = field(default_factory=dict)  # by the backend that answered with it

    def after(self, setback: Setback, policy: Policy, output_began: bool, generated: int = 0) -> Action:
        """Raises the setback's error if there is to be no further attempt."""
        failure, demand = setback.failure, self.demand
        if failure is Failure.CROWDED:  # some tokens went unseen, so now it reserves all that it may need
            demand = demand._replace(tokens=demand.tokens + demand.growth, growth=0)
        pauses = demand.pauses + (failure in (Failure.PAUSED, Failure.CROWDED))
        self.demand = demand._replace(
            avoid=demand.avoid | {setback.address}, generated=generated, pauses=pauses
        )
        if failure in (Failure.PAUSED, Failure.CROWDED, Failure.UNREACHED, Failure.BROKEN):
            self.ahead = True
        elif setback.error:
            self.refusals[setback.address] = setback.error
        self.action = Action.CONTINUE
        if setback.error:
            self.failures.append(failure)
            self.action = policy.decide(self.failures, output_began)
            if self.action is Action.GIVE_UP:
                raise setback.error from None
        return self.action
