"""The latest requests, and those that are running. A record is described only when it is asked for."""

from collections import deque
from collections.abc import Mapping
from itertools import chain

from gateway.telemetry.observer import Record, Sink

CAPACITY = 8192  # records in all, shared equally by the shelves
PER_SHELF = 1000
SHELVES = 2048


class Recent(Sink):
    """Each key has a shelf for its errors and one for the rest, so a flood pushes out only its own kind."""

    def __init__(self) -> None:
        self._running: set[Record] = set()
        self._shelves: dict[tuple[str, bool], deque[Record]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._shelves.values()))

    def on_start(self, record: Record, headers: Mapping[str, str]) -> None:
        self._running.add(record)

    def on_end(self, record: Record) -> None:
        self._running.discard(record)
        label = record.key, record.error is None
        if label not in self._shelves:
            self._add_shelf(label)
        self._shelves[label].append(record)

    def newest_first(self) -> list[Record]:
        return sorted(chain(self._running, *self._shelves.values()), key=lambda record: -record.arrived)

    def _add_shelf(self, label: tuple[str, bool]) -> None:
        shelves = self._shelves
        if len(shelves) == SHELVES:
            del shelves[min(shelves, key=lambda each: shelves[each][-1].arrived)]
        share = min(CAPACITY // (len(shelves) + 1), PER_SHELF)
        shelves[label] = deque(maxlen=share)
        for each, shelf in shelves.items():
            if shelf.maxlen != share:
                shelves[each] = deque(shelf, share)
