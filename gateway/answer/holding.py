"""What of an answer is kept from the client until its end, when it has been verified. Pure.

A tool call is always held: half of one is of no use, and could not be taken back after a crash.
"""

from enum import Enum, auto

from gateway.core.types import Json
from gateway.dialects.answer import Channel
from gateway.dialects.base import Generative, Reading


class Holding(Enum):
    NOTHING = auto()
    CALLS = auto()
    TEXT_AND_CALLS = auto()  # the text was written without its schema, to see whether a call would follow
    ALL = auto()  # a call is demanded. Prose is dropped, and without the call nothing is sent.


_FROM = {Holding.CALLS: {Channel.CALL}, Holding.TEXT_AND_CALLS: {Channel.CALL, Channel.TEXT}}


def holding_for(reading: Reading, body: Json) -> Holding:
    """`body` is what the backend gets."""
    found = reading.constraints
    if not found.may_call:
        return Holding.NOTHING
    if found.must_call:
        return Holding.ALL
    return Holding.TEXT_AND_CALLS if found.output and "response_format" not in body else Holding.CALLS


class Hold:
    """Decides which events wait for verification: a tool call's first, and all after it, to keep order."""

    def __init__(self, dialect: Generative, holding: Holding) -> None:
        self._dialect, self._holding = dialect, holding
        self.begun = holding is Holding.ALL
        self._called = False

    @property
    def must_read(self) -> bool:
        """Whether an event of plain text may concern it."""
        return self.begun or self._holding is Holding.TEXT_AND_CALLS

    def drops(self, event: Json) -> bool:
        return self._holding is Holding.ALL and not self._called and self._dialect.is_droppable_prose(event)

    def takes(self, event: Json) -> bool:
        if self._holding is not Holding.NOTHING and not self._called:
            channels = {piece.channel for piece in self._dialect.pieces(event)}
            self._called = Channel.CALL in channels
            self.begun = self.begun or not channels.isdisjoint(_FROM[self._holding])
        return self.begun
