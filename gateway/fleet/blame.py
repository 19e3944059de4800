"""Tells a request that takes backends down from those that merely shared one with it."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from cachetools import TLRUCache, TTLCache

_SENT_BY_OTHERS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_REMEMBERED = 10_000
_STRIKE_SECONDS = 3600  # longer than any one attempt, however short the quarantine


class Cause(StrEnum):
    CRASH = "crash"
    STALL = "stall"
    OUTSIDE = "outside"  # killed or stopped by someone else
    LOST = "lost"  # a connection failed, and no process of ours says why


@dataclass(frozen=True, slots=True)
class Fault:
    """What a request learns about the failure of the backend that it was on."""

    cause: Cause
    alone: bool
    detail: str
    seen: bool = True  # whether a process of ours showed the cause


def cause_of_exit(status: int) -> Cause:
    """llama-server exits with 0 after SIGTERM; a wrapper script turns signal N into 128 + N."""
    outside = status == 0 or -status in _SENT_BY_OTHERS or status - 128 in _SENT_BY_OTHERS
    return Cause.OUTSIDE if outside else Cause.CRASH


class Quarantine:
    """Counts the crashes that a request was present at, by its fingerprint, and quarantines a culprit."""

    def __init__(self, seconds: Callable[[], float], clock: Callable[[], float]) -> None:
        def expiry(request: bytes, value: object, now: float) -> float:
            return now + seconds()

        self._strikes: TTLCache[bytes, int] = TTLCache(_REMEMBERED, _STRIKE_SECONDS, clock)
        self._convicted: TLRUCache[bytes, bool] = TLRUCache(_REMEMBERED, expiry, clock)
        self._maybe_any = False  # every request asks, and a timed cache is slow to say that it is empty

    def __bool__(self) -> bool:
        self._maybe_any = self._maybe_any and bool(self._strikes or self._convicted)
        return self._maybe_any

    @property
    def quarantined(self) -> int:
        return len(self._convicted)

    def is_quarantined(self, request: bytes) -> bool:
        return request in self._convicted

    def must_run_alone(self, request: bytes) -> bool:
        return self._strikes.get(request, 0) >= 2

    def record(self, request: bytes, fault: Fault) -> bool:
        """Notes a failure, and says whether it convicts the request.

        One failure may be chance. Where the cause cannot be seen, even two may be someone's restarts.
        """
        if fault.cause is Cause.OUTSIDE:
            return False
        self._maybe_any = True
        strikes = self._strikes[request] = self._strikes.get(request, 0) + 1
        if not fault.alone or strikes < (2 if fault.seen and fault.cause is not Cause.LOST else 3):
            return False
        del self._strikes[request]
        self._convicted[request] = True
        return True

    def acquit(self, request: bytes) -> None:
        self._strikes.pop(request, None)
