"""Decides whether a backend that shows no progress is still at work, from its pace and its process."""

import time
from collections.abc import Callable
from functools import reduce

from gateway.backend.pace import Pace, Work
from gateway.backend.slots import Slots

# Since the last call: the CPU seconds of a process's busiest thread, and the bytes that it read and wrote.
Meter = Callable[[], tuple[float, int]]
LEAST_CPU_SHARE = 0.005  # answering our questions takes less
LEAST_COPIED = 2**20


class SilenceBudget:
    """Works out how long a backend may be silent, from the requests that it has in hand."""

    def __init__(self) -> None:
        self.pace = Pace()
        self.meter: Meter | None = None  # for a process of ours
        self.in_hand: dict[Callable[[], Work], float] = {}  # what is left of each request, and its start
        self._abandoned, self._abandoned_at = Work(), 0.0
        self._reading = 0  # which may be for another client of a server that we do not run
        self.ran_at = 0.0  # when its process was last seen to run
        self._since = self._sampled_at = self._spent = 0.0

    def release(self, left: Callable[[], Work], finished: bool) -> None:
        """A backend goes on with a prompt whose client has left."""
        began = self.in_hand.pop(left)
        if not finished:
            work, before = left(), self._abandoned
            self._abandoned = Work(max(work.tokens, before.tokens), max(work.images, before.images))
            self._abandoned_at = began

    def saw(self, slots: Slots) -> None:
        self._reading = slots.reading
        if not slots.busy:
            self._abandoned = Work()

    def excused_from(self, worked_at: float, context: int, stall: float) -> float:
        """The time from which `stall` is to be counted, or 0 if from its last progress. It takes a sample."""
        work = reduce(Work.plus, (left() for left in self.in_hand), self._abandoned)
        work = work._replace(tokens=max(work.tokens, self._reading))
        since = max(worked_at, min(self.in_hand.values(), default=self._abandoned_at))
        more = self.pace.allowed(work, context) - stall
        excused = since + more if more > 0 else 0
        if not self.meter:
            return excused
        # A machine that has become busy stretches the time by the clock, and not the time on the CPU.
        # A hang in a grammar runs on the CPU too, but soon for longer than the work can take.
        now, (ran, copied) = time.monotonic(), self.meter()
        share = ran / (now - self._sampled_at)
        self.ran_at = now if ran else self.ran_at
        first = since != self._since  # then some of the sample is of earlier work
        self._since, self._sampled_at, self._spent = since, now, 0 if first else self._spent + ran
        if work.copies and copied >= LEAST_COPIED:
            return max(excused, now)
        runs = share > LEAST_CPU_SHARE and not first
        if runs and self._spent < self.pace.allowed(work, context, on_cpu=True):
            return max(excused, now - stall * min(share, 0.5))  # the less it runs, the rarer such samples are
        return excused
