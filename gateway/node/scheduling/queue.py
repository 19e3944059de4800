"""One model's waiting requests: by priority, and within that fairly between API keys."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, zip_longest

from gateway.core.sender import Priority
from gateway.node.scheduling.entities import Ticket

STARVED_SECONDS = 30  # for which a priority may wait with no slot, before it gets the next one
REST = 3  # after its turn, it leaves the slot to higher priorities for this many times as long
Line = tuple[Priority, str]


class FairQueue:
    def __init__(self) -> None:
        self._lines: dict[Line, dict[Ticket, None]] = {}  # the one served longest ago first
        self._running: Counter[Line] = Counter()  # slots in use
        self._rests_until = dict.fromkeys(Priority, 0.0)
        self.overtaken_at = dict.fromkeys(Priority, 0.0)  # when a higher priority last took a slot first
        self.slotless: set[Ticket] = set()

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[Ticket]:
        return chain.from_iterable(self._lines.values())

    @property
    def priority(self) -> Priority:
        """The highest that waits."""
        return max((priority for priority, _ in self._lines), default=Priority.LOW)

    def add(self, ticket: Ticket, ahead: bool = False) -> None:
        line = self._lines.setdefault(_line(ticket), {})
        if not ticket.demand.slots:
            self.slotless.add(ticket)
        if ahead:
            self._lines[_line(ticket)] = {ticket: None} | line
        elif ticket.demand.returns:
            self._lines[_line(ticket)] = dict.fromkeys(
                sorted([*line, ticket], key=lambda each: each.demand.arrived)
            )
        else:
            line[ticket] = None

    def discard(self, ticket: Ticket) -> None:
        line = self._lines.get(_line(ticket), {})
        line.pop(ticket, None)
        self.slotless.discard(ticket)
        if not line:
            self._lines.pop(_line(ticket), None)

    def take(self, ticket: Ticket, now: float) -> None:
        """Removes a ticket that is being served, and sends its key to the back."""
        ticket.owed = self._is_starved(ticket.demand.priority, now)
        for lower in Priority:
            if lower < ticket.demand.priority and ticket.demand.slots:
                self.overtaken_at[lower] = now
        self._lines[_line(ticket)] = self._lines.pop(_line(ticket))
        self.discard(ticket)

    def began(self, ticket: Ticket) -> None:
        self._running[_line(ticket)] += ticket.slots

    def ended(self, ticket: Ticket, now: float) -> None:
        self._running[_line(ticket)] -= ticket.slots
        if ticket.slots:
            rest = min(REST * (now - ticket.since), STARVED_SECONDS)
            self._rests_until[ticket.demand.priority] = now + rest

    def in_turn(self, now: float) -> Iterator[Ticket]:
        """In a priority, the key with the fewest slots in use goes first; in a key, whoever came first."""
        priorities = sorted({priority for priority, _ in self._lines}, reverse=True)
        if len(priorities) > 1:
            priorities.sort(key=lambda each: not self._is_starved(each, now))
        for priority in priorities:
            keys = [line for line in self._lines if line[0] is priority]
            keys.sort(key=self._running.__getitem__)
            yield from filter(None, chain.from_iterable(zip_longest(*map(self._lines.__getitem__, keys))))

    def to_shed(self, joined: Ticket) -> Ticket:
        """Who leaves a full queue: the newest in the lowest priority's longest line, unless it is paused."""
        newest = {line: next(reversed(tickets)) for line, tickets in self._lines.items()}
        worst = max(
            (line for line in newest if not newest[line].demand.pauses),
            key=lambda line: (-line[0], len(self._lines[line]), line == _line(joined)),
        )
        return newest[worst]

    def _is_starved(self, priority: Priority, now: float) -> bool:
        since = min(next(iter(tickets)).since for line, tickets in self._lines.items() if line[0] is priority)
        runs = any(slots for line, slots in self._running.items() if line[0] is priority)
        return not runs and now - since > STARVED_SECONDS and now >= self._rests_until[priority]


def _line(ticket: Ticket) -> Line:
    return ticket.demand.priority, ticket.demand.key
