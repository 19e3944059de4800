"""One model's waiting requests, served fairly between API keys."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, zip_longest

from gateway.policy.entities import Ticket


class FairQueue:
    def __init__(self) -> None:
        self._lines: dict[str, dict[Ticket, None]] = {}  # by key, the one served longest ago first
        self.running: Counter[str] = Counter()  # slots in use, by key
        self.slotless: set[Ticket] = set()

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[Ticket]:
        return chain.from_iterable(self._lines.values())

    def add(self, ticket: Ticket, ahead: bool = False) -> None:
        line = self._lines.setdefault(ticket.demand.key, {})
        if not ticket.demand.slots:
            self.slotless.add(ticket)
        if ahead:
            self._lines[ticket.demand.key] = {ticket: None} | line
        else:
            line[ticket] = None

    def discard(self, ticket: Ticket) -> None:
        line = self._lines.get(ticket.demand.key, {})
        line.pop(ticket, None)
        self.slotless.discard(ticket)
        if not line:
            self._lines.pop(ticket.demand.key, None)

    def take(self, ticket: Ticket) -> None:
        """Removes a ticket that is being served, and sends its key to the back."""
        self._lines[ticket.demand.key] = self._lines.pop(ticket.demand.key)
        self.discard(ticket)

    def in_turn(self) -> Iterator[Ticket]:
        """The key with the fewest slots in use goes first; within a key, first come is first served."""
        lines = (self._lines[key] for key in sorted(self._lines, key=self.running.__getitem__))
        return filter(None, chain.from_iterable(zip_longest(*lines)))

    def to_shed(self, key: str) -> Ticket:
        """Who leaves a full queue that `key` has just joined: the newest in the longest line."""
        longest = max(self._lines, key=lambda name: (len(self._lines[name]), name == key))
        return next(reversed(self._lines[longest]))
