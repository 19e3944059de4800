"""What a request tells a fleet when it asks for a lease."""

from typing import NamedTuple

from gateway.core.sender import Priority
from gateway.fleet.prefix import PrefixMark


class Demand(NamedTuple):
    """What a request needs from a backend."""

    arrived: float
    key: str = ""
    slots: int = 1  # 0 keeps the backend up without using a slot, as tokenizing does
    tokens: float = 0  # the most that it may put in the KV cache, apart from `growth`
    marks: tuple[PrefixMark, ...] = ()
    alone: bool = False
    keep_alive: float | None = None
    avoid: frozenset[str] = frozenset()  # nodes that have failed it; used only if there is no other
    unfit: frozenset[str] = frozenset()  # servers that lack the context or a feature that it needs
    priority: Priority = Priority.NORMAL
    # For an answer that can be paused, and only for such a one: the most tokens that it may have.
    growth: float = 0
    generated: int = 0  # of those
    pauses: int = 0
    returns: bool = False  # to its place in the queue, which it left for a fallback that refused it
    seeded: bool = False  # its client or its model chose a seed, and a pause would change what that gives
