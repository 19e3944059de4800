"""What of an answer is kept from the client until its end, when it has been verified. Pure.

A tool call is held, since half of one could not be taken back after a crash. But a client gives up on a
stream that says nothing for minutes, so a long call flows, and only its ending is held. A call that
repeats an earlier one never flows: it may be a loop, and an agent would run every copy.
"""

from collections.abc import Sequence
from enum import Enum, auto
from time import monotonic

from gateway.core.types import Json
from gateway.dialects.answer import Channel, Piece
from gateway.dialects.base import Generative, Reading

LONG_CALL, SLOW_CALL = 1024, 10  # characters of arguments, or seconds, after which a call flows
HALF_A_TAG = 64  # characters. A cut can leave that in the arguments, so a copy may end otherwise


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


class Repeats:
    """Follows an answer's pieces, to tell whether its last calls only repeat earlier ones."""

    def __init__(self) -> None:
        self.copies = 0  # whole calls, just before the latest
        self._earlier: set[str] = set()  # each is a name and its arguments
        self._latest: list[str] = []
        self._alike: list[str] = []  # the earlier ones that begin as the latest does
        self._length = self._new = 0  # of the latest, and of its part since it was like none

    @property
    def is_repeating(self) -> bool:
        return bool(self._alike or (self.copies and self._new < HALF_A_TAG))

    def see(self, piece: Piece) -> None:
        if piece.channel is Channel.CALL:
            whole = "".join(self._latest)
            self.copies = self.copies + 1 if whole in self._earlier else 0
            self._earlier.add(whole)
            self._latest, self._alike, self._length, self._new = [], list(self._earlier), 0, 0
        elif piece.channel is not Channel.ARGUMENTS:
            return
        self._alike = [each for each in self._alike if each.startswith(piece.text, self._length)]
        self._latest.append(piece.text)
        self._length += len(piece.text)
        self._new += 0 if self._alike else len(piece.text)


class Hold:
    """Decides which events wait for verification: a tool call's first, and all after it, to keep order."""

    def __init__(self, dialect: Generative, holding: Holding, flowed: Sequence[Json] = ()) -> None:
        """`flowed` is what the client has of an answer whose call flows already."""
        self._dialect, self._holding, self.flowing = dialect, holding, bool(flowed)
        self._begun = holding is Holding.ALL
        self._called_at, self._written, self._repeats = 0.0, 0, Repeats()
        for event in flowed:
            self.takes(event)

    @property
    def must_read(self) -> bool:
        """Whether an event of plain text may concern it."""
        return self._begun or self._holding is Holding.TEXT_AND_CALLS

    @property
    def may_flow(self) -> bool:
        is_slow = bool(self._called_at) and monotonic() - self._called_at >= SLOW_CALL
        return not self._repeats.is_repeating and (self.flowing or is_slow or self._written >= LONG_CALL)

    def drops(self, event: Json) -> bool:
        is_before_call = self._holding is Holding.ALL and not self._called_at
        return is_before_call and self._dialect.is_droppable_prose(event)

    def takes(self, event: Json) -> bool:
        if self._holding is Holding.NOTHING:
            return False
        was_repeating = self._repeats.is_repeating
        for piece in self._dialect.pieces(event):
            self._repeats.see(piece)
            channel, text, _ = piece
            self._begun = self._begun or channel in _FROM[self._holding]
            self._called_at = self._called_at or (monotonic() if channel is Channel.CALL else 0)
            self._written += len(text) if channel is Channel.ARGUMENTS else 0
        return bool(was_repeating or self._repeats.is_repeating) if self.flowing else self._begun
