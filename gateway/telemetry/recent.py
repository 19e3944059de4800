"""The latest requests, and those that are running. A record is described only when it is asked for."""

from collections import deque
from collections.abc import Mapping
from itertools import chain

from gateway.telemetry.observer import Record, Sink

CAPACITY = 8192  # records in all, shared equally by the rings
PER_RING = 1000
RINGS = 2048


class RecentRequests(Sink):
    """Keeps records in two rings for each key, errors and the rest, so a flood pushes out only its kind."""

    def __init__(self) -> None:
        self._running: set[Record] = set()
        self._rings: dict[tuple[str, bool], deque[Record]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._rings.values()))

    def on_start(self, record: Record, headers: Mapping[str, str]) -> None:
        self._running.add(record)

    def on_end(self, record: Record) -> None:
        self._running.discard(record)
        label = record.key, record.error is None
        if label not in self._rings:
            self._add_ring(label)
        self._rings[label].append(record)

    def newest_first(self) -> list[Record]:
        return sorted(chain(self._running, *self._rings.values()), key=lambda record: -record.arrived)

    def _add_ring(self, label: tuple[str, bool]) -> None:
        rings = self._rings
        if len(rings) == RINGS:
            del rings[min(rings, key=lambda each: rings[each][-1].arrived)]
        share = min(CAPACITY // (len(rings) + 1), PER_RING)
        rings[label] = deque(maxlen=share)
        for each, ring in rings.items():
            if ring.maxlen != share:
                rings[each] = deque(ring, share)
