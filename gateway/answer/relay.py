"""Passes a backend's events on: whole ones only, and the ending not at all until it is verified.

It takes bytes and gives bytes, with no sockets. An ordinary token goes through without being parsed.
"""

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from gateway.answer.holding import Hold, Holding
from gateway.answer.screening.screen import Screen
from gateway.answer.skipping import USUAL_TOKEN, Patterns
from gateway.answer.splice import Splice
from gateway.answer.stopper import Stopper
from gateway.backend.errors import translate
from gateway.backend.http import TransportError
from gateway.core.errors import answer_too_large
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.wire import sse
from gateway.wire.spool import Spool

_STARTS = b"data: {"
ENDING_EVENTS = 3  # at most: the finish, the usage, and an error
HOLD_STEP, PACKING = 64 * 1024, 8  # events are kept packed, at least this many times smaller


class Filters(NamedTuple):
    """What a relay's events pass through, in this order."""

    stopper: Stopper | None = None
    screen: Screen | None = None
    splice: Splice | None = None
    hold: Hold | None = None


class Relay:
    """Forwards a backend's stream to the client, all but its ending. `feed` raises any error in it."""

    prompt_read = False

    def __init__(
        self,
        dialect: Generative,
        deliver: Callable[[bytes], None],
        limit: int,
        filters: Filters = Filters(),  # noqa: B008
        on_held: Callable[[int], None] = lambda events: None,
        on_flow: Callable[[], None] | None = None,
    ) -> None:
        """`on_held` counts the events that are kept back. With `on_flow`, a long call is let go."""
        self._dialect, self._deliver, self._on_held, self._on_flow = dialect, deliver, on_held, on_flow
        self._stopper, self._screen, self._splice, hold = filters
        self._hold = hold or Hold(dialect, Holding.NOTHING)
        self._use(Patterns(USUAL_TOKEN, dialect.notable))
        self._framer = sse.Framer()
        self._left = limit
        self.spool = Spool()  # of what is held
        self._unread = False  # whether events may go through unparsed
        self._skipped = b""  # the latest of those
        self.closing: list[Json] = []
        self.heard = 0.0

    @property
    def held(self) -> list[Json]:
        blocks = self.spool.blocks() if self.spool.size else ()
        return [event for block in blocks for event in sse.decode_all(block)]

    def feed(self, data: bytes) -> None:
        self._left -= len(data)
        if self._left < 0:
            raise answer_too_large()
        if self._unread and (
            self._usual(data)
            or (data.endswith(b"}\n\n") and data.startswith(_STARTS) and not self._notable(data))
        ):
            self.heard, self._skipped = monotonic(), data
            self._deliver(data)
            return
        events, at = self._framer.feed(data), 0
        while (end := events.find(sse.END, at)) >= 0:
            run = self._ordinary_run(events, at)
            if run:
                self.heard, self._skipped = monotonic(), events[at:run]
                self._deliver(self._skipped)
            else:
                self._read(events[at : end + len(sse.END)].lstrip(b"\n"))
            at = run or end + len(sse.END)
        self._unread = self._passes() and not self._framer.pending

    def _use(self, patterns: Patterns) -> None:
        self._usual, self._notable = patterns.usual.fullmatch, patterns.notable.search

    def _ordinary_run(self, events: bytes, at: int) -> int:
        """Where the events from `at` that need no reading end, or 0."""
        if not self._passes() or not events.startswith(_STARTS, at):
            return 0
        found = self._notable(events, at)
        last = events.rfind(b"}\n\n", at, found.start() if found else None)
        return last + 3 if last >= 0 else 0

    def _passes(self) -> bool:
        is_read = self.closing or self._splice or self._stopper or self._hold.must_read
        return bool(self.heard) and not is_read and (not self._screen or self._screen.asleep)

    def _read(self, raw: bytes) -> None:
        event = _decode(raw)
        if event is None:
            return  # a ping is no progress, and the client gets pings of our own
        if error := event.get("error"):
            raise translate(error)
        self.heard = monotonic()
        for taken in self._stopper.take(event) if self._stopper else (event,):
            for each in self._screened(self._screen, taken) if self._screen else (taken,):
                self._route(each, raw if each is event else sse.encode(each))

    def _screened(self, screen: Screen, event: Json) -> list[Json]:
        if self._skipped:
            screen.recall([_decode(sse.split(self._skipped)[-1]) or {}])
        events, self._skipped = list(screen.take(event)), b""
        self._use(screen.patterns)
        if len(events) != 1:
            self._on_held(1 - len(events))
        return events

    def _route(self, event: Json, raw: bytes) -> None:
        if self._hold.drops(event):
            return  # before the splice, which knows only what the client got
        if self._splice:
            if not self._splice.admit(event):
                return
            raw = self._splice.rename(sse.encode(event))
            event = _decode(raw) or event
        if self._dialect.is_closing(event):
            self.closing.append(event)
        elif self._hold.takes(event):
            self._on_held(1)
            self.spool.add(raw)
            if self._on_flow and self._hold.may_flow:
                self._on_flow()
                self._flow()
        else:
            self._deliver(raw)

    def _flow(self) -> None:
        held, self.spool, self._hold.flowing = self.spool, Spool(), True
        events, self.spool.on_block = b"".join(held.blocks()), held.on_block
        self._on_held(-events.count(sse.END))
        self._deliver(events)


class Gatherer:
    """Stands in for a relay when the client does not stream. The events are read together, at the end."""

    prompt_read = False

    def __init__(
        self,
        dialect: Generative,
        arrived: Callable[[int], None],
        limit: int,
        choices: int,
        hold: Callable[[int], None] | None = None,
    ) -> None:
        """`hold` claims memory as the answer grows."""
        self._hold, self._due = hold, min(HOLD_STEP, limit)
        self._dialect, self._arrived, self._limit, self._choices = dialect, arrived, limit, choices
        self._uncounted = 2 * choices  # a finish and a usage are no tokens; only `read` tells them apart
        self.spool = Spool()
        self.passed: list[Json] = []
        self.held: list[Json] = []
        self.closing: list[Json] = []
        self.heard = 0.0

    def feed(self, data: bytes) -> None:
        self.spool.add(data)
        if (size := self.spool.size) > self._due:
            if size > self._limit:
                raise answer_too_large()
            self._due = min(size + HOLD_STEP, self._limit)
            if self._hold:
                self._hold(size // PACKING)
        if events := data.count(b"data: {"):  # a ping is no progress
            self.heard = monotonic()
            self._uncounted -= (skipped := min(events, self._uncounted))
            self._arrived(events - skipped)

    def read(self, holding: Holding, screen: Screen | None) -> None:
        """Sorts the events into `passed`, `held` and `closing`. Then raises any error that they carry."""
        raw = b"".join(self.spool.blocks()).replace(b"\r", b"")
        try:
            events = sse.decode_all(raw[: raw.rfind(sse.END) + 2].removesuffix(sse.DONE))
        except ValueError:
            raise TransportError("the backend sent a broken event") from None
        if screen and (holding is not Holding.NOTHING or b"<" in raw or b"[/" in raw):
            events = [each for event in events for each in screen.take(event)]
        tail = -ENDING_EVENTS if self._choices == 1 else 0  # one of several may end at any point
        said, error = events[:tail], None
        for event in events[tail:]:
            if not (error := error or event.get("error")):
                (self.closing if self._dialect.is_closing(event) else said).append(event)
        if holding is Holding.NOTHING:
            self.passed = said
        hold = Hold(self._dialect, holding)
        for event in said if holding is not Holding.NOTHING else ():
            if not hold.drops(event):
                (self.held if hold.takes(event) else self.passed).append(event)
        if error:
            raise translate(error)


def _decode(raw: bytes) -> Json | None:
    try:
        return sse.decode(raw)
    except ValueError:
        raise TransportError("the backend sent a broken event") from None
