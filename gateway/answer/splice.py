"""Joins a new backend's stream to what the client has had already. Pure."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from gateway.core.types import Json
from gateway.dialects.answer import Channel, ToolCall
from gateway.dialects.base import Generative


class Diverged(Exception):
    """The replay does not say what was sent, so the stream cannot be continued truthfully."""


class Splice:
    """Drops what the client has, and gives the rest the ids that the client knows.

    In a replay the new stream must first repeat all that was sent. After a prefill it repeats only the
    events that open a stream.
    """

    def __init__(self, dialect: Generative, sent: list[Json], replay: bool, mute: bool = False) -> None:
        self._dialect, self.replay = dialect, replay
        self._mute = mute  # every token that was asked for has been sent, and only the ending is missing
        self._first = sent[0] if sent else None
        self._ids: dict[bytes, bytes] = {}
        self._frames: deque[Json] = deque()  # sent events that say nothing, such as the role
        said: dict[tuple[int, Channel], list[str]] = {}
        for event in sent:
            pieces = dialect.pieces(event)
            if not pieces:
                self._frames.append(event)
            for piece in pieces if replay else ():
                said.setdefault((piece.choice, piece.channel), []).append(piece.text)
        self._said = {key: "".join(texts) for key, texts in said.items()}
        self._repeated = dict.fromkeys(self._said, 0)

    @property
    def caught_up(self) -> bool:
        return not self._said

    def admit(self, event: Json) -> bool:
        """Whether the client is still to get this event. Raises Diverged."""
        if self._first is not None:
            self.learn_ids(event, self._first)
            self._first = None
        if self._dialect.is_closing(event):
            return True
        pieces = self._dialect.pieces(event)
        if not pieces:
            if self._frames:
                self.learn_ids(event, self._frames.popleft())
                return False
            return self.caught_up
        if self.caught_up:
            self._frames.clear()
            return not self._mute
        for piece in pieces:
            key = piece.choice, piece.channel
            if key not in self._said or not self._said[key].startswith(piece.text, self._repeated[key]):
                raise Diverged
            self._repeated[key] += len(piece.text)
            if self._repeated[key] == len(self._said[key]):
                del self._said[key]
        return False

    def rename(self, raw: bytes) -> bytes:
        for new, old in self._ids.items():
            raw = raw.replace(new, old)
        return raw

    def learn_ids(self, new: Any, old: Any) -> None:
        """From events that say the same."""
        for new_id, old_id in zip(_ids(new), _ids(old), strict=False):
            if new_id and new_id != old_id:
                self._ids.setdefault(b'"%b"' % new_id.encode(), b'"%b"' % old_id.encode())


class CallSplice(Splice):
    """For an answer that is written again from the end of its thought, to learn whether a call follows.

    Text that repeats what was sent goes on as in a replay. After any other, only a call gets through.
    """

    def __init__(self, dialect: Generative, sent: list[Json], most: int) -> None:
        """It gives up after `most` events that the client does not get."""
        spoken = [each for each in sent if all(p.channel is Channel.TEXT for p in dialect.pieces(each))]
        super().__init__(dialect, spoken, replay=True)
        self._left, self._differs = most, False

    def admit(self, event: Json) -> bool:
        channels = {piece.channel for piece in self._dialect.pieces(event)}
        if Channel.CALL in channels:
            self._said.clear()
        if self.caught_up or not channels:
            return super().admit(event)
        if (left := self._left) <= 0:
            raise Diverged
        self._left = left - 1
        if Channel.TEXT in channels and not self._differs:
            try:
                return super().admit(event)
            except Diverged:
                self._differs = True
        return False


class ArgumentSplice(Splice):
    """For half a call that is continued from a prefill, which the backend echoes as it has parsed it.

    That must begin with the arguments that were sent. `admit` cuts them out of the event.
    """

    def __init__(self, dialect: Generative, sent: list[Json], calls: list[ToolCall]) -> None:
        super().__init__(dialect, sent[:1], replay=True)
        self._due = [each.arguments for each in calls]  # what the echo of each has yet to repeat

    @property
    def caught_up(self) -> bool:
        return not any(self._due)

    def admit(self, event: Json) -> bool:
        calls = ((event.get("choices") or [{}])[0].get("delta") or {}).get("tool_calls") or [{}]
        if (index := calls[0].get("index", len(self._due))) >= len(self._due):
            is_echo = not self.caught_up and self._dialect.pieces(event)
            return not is_echo and super().admit(event)
        text, due = calls[0]["function"].get("arguments") or "", self._due[index]
        if not (text.startswith(due) or due.startswith(text)):
            raise Diverged
        calls[0], self._due[index] = (
            {"index": index, "function": {"arguments": text[len(due) :]}},
            due[len(text) :],
        )
        return len(text) > len(due)


def _ids(value: Any) -> Iterator[str]:
    """The ids in an event, outermost first."""
    if isinstance(value, dict):
        yield from [value["id"]] if isinstance(value.get("id"), str) else ()
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _ids(inner)
