"""Server-sent events: framing, and reading one event."""

import orjson

from gateway.core.types import Json

END = b"\n\n"
PING = b": ping\n\n"
DONE = b"data: [DONE]\n\n"


class Framer:
    """Cuts a byte stream at event boundaries, so that half an event is never passed on."""

    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> bytes:
        """The whole events that `data` completes. JSON escapes CR, so a bare one ends a CRLF line."""
        searched = max(len(self.pending) - 1, 0)
        self.pending += data.replace(b"\r", b"")
        end = self.pending.rfind(END, searched)
        if end < 0:
            return b""
        whole = bytes(self.pending[: end + len(END)])
        del self.pending[: end + len(END)]
        return whole


def split(events: bytes) -> list[bytes]:
    return [event.lstrip(b"\n") + END for event in events.split(END) if event.strip()]


def decode(event: bytes) -> Json | None:
    """The data of one event; None for one that says nothing. Raises ValueError if it is no JSON object."""
    if event.startswith(b"data: {"):  # nearly always it is one line of JSON, and nothing else
        try:
            plain: Json = orjson.loads(event[6:])
            return plain
        except orjson.JSONDecodeError:
            pass  # several lines, or a stray byte
    lines = event.rstrip(b"\n").split(b"\n")
    text = b"\n".join(line.partition(b":")[2] for line in lines if line.startswith(b"data:"))
    if text.strip() in (b"", b"[DONE]", b"null"):  # llama-server sends null as it begins a later prompt
        return None
    try:
        data = orjson.loads(text)
    except orjson.JSONDecodeError:
        data = orjson.loads(text.decode(errors="replace"))  # a stray byte from the model
    if not isinstance(data, dict):
        raise ValueError("an event's data is not a JSON object")
    return data


def decode_all(events: bytes) -> list[Json]:
    if events.startswith(b"data: {"):
        try:  # as one JSON array, if they are all single lines of data
            plain: list[Json] = orjson.loads(b"[%b]" % events[6:].replace(b"\n\ndata: {", b",{"))
            return plain
        except orjson.JSONDecodeError:
            pass
    return [data for event in split(events) if (data := decode(event)) is not None]


def encode(data: Json, name: str | None = None) -> bytes:
    line = b"data: %b\n\n" % orjson.dumps(data)
    return b"event: %b\n%b" % (name.encode(), line) if name else line
