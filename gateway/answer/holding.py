"""What of an answer is kept from the client until its end, when it has been verified. Pure.

A tool call is held, since half of one could not be taken back after a crash. But a client gives up on a
stream that says nothing for minutes, so a long call flows, and only its ending is held.
"""

from enum import Enum, auto
from time import monotonic

from gateway.core.types import Json
from gateway.dialects.answer import Channel
from gateway.dialects.base import Generative, Reading

LONG_CALL, SLOW_CALL = 1024, 10  # characters of arguments, or seconds, after which a call flows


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

    def __init__(self, dialect: Generative, holding: Holding, flowing: bool = False) -> None:
        self._dialect, self._holding, self.flowing = dialect, holding, flowing
        self._begun = holding is Holding.ALL
        self._called_at, self._written = 0.0, 0

    @property
    def must_read(self) -> bool:
        """Whether an event of plain text may concern it."""
        return self._begun or self._holding is Holding.TEXT_AND_CALLS

    @property
    def is_long(self) -> bool:
        return bool(self._called_at) and (
            self._written >= LONG_CALL or monotonic() - self._called_at >= SLOW_CALL
        )

    def drops(self, event: Json) -> bool:
        is_before_call = self._holding is Holding.ALL and not self._called_at
        return is_before_call and self._dialect.is_droppable_prose(event)

    def takes(self, event: Json) -> bool:
        if self._holding is Holding.NOTHING or self.flowing:
            return False
        for channel, text, _ in self._dialect.pieces(event):
            self._begun = self._begun or channel in _FROM[self._holding]
            self._called_at = self._called_at or (monotonic() if channel is Channel.CALL else 0)
            self._written += len(text) if channel is Channel.ARGUMENTS else 0
        return self._begun
