"""The content blocks of an Anthropic answer: each starts once and stops once, and none is empty."""

import secrets
from collections.abc import Iterable, Iterator

import orjson

from gateway.core.types import Json
from gateway.dialects.typed import Mender
from gateway.wire import sse

# By a delta's type: the type of its block, and the key of its text.
DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("tool_use", "partial_json"),
}
_DELTA_START = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%b"'
)


class Blocks(Mender):
    """Prose starts with its first delta and stops at the next block. Calls stop only with the message.

    An agent runs a call as soon as its block stops, which must not be before it is verified.
    """

    def __init__(self, body: Json) -> None:
        self._body = body
        self._begun = False
        self._count = 0
        self._prose: str | None = None  # the type of the last block, if that is open text or thinking
        self._calls: dict[int, int] = {}  # from the backend's index to the client's
        self._sound: bytes | None = None  # how an event begins that needs no mending

    def mend(self, events: bytes) -> bytes:
        if self._sound and events.count(self._sound) == events.count(sse.END):
            return events
        return super().mend(events)

    def take(self, event: Json) -> Iterator[Json]:
        kind, self._sound = event.get("type"), None
        if not self._begun:
            self._begun = True
            yield event if kind == "message_start" else self._missing_start()
        if kind == "content_block_start":
            yield from self._start_call(event)
        elif kind == "content_block_delta":
            yield from self._add(event)
        elif kind == "message_delta":
            yield from self._stop_prose()
            yield from ({"type": "content_block_stop", "index": index} for index in self._calls.values())
            yield event
        elif kind == "message_stop":
            yield event

    def _start_call(self, event: Json) -> Iterator[Json]:
        """llama-server starts a block again in its last chunk, and ignores a ban on parallel calls."""
        if event["content_block"]["type"] != "tool_use" or event["index"] in self._calls:
            return
        if self._calls and self._body.get("tool_choice", {}).get("disable_parallel_tool_use"):
            return
        yield from self._start(event["content_block"] | {"input": {}})
        self._calls[event["index"]] = self._count - 1

    def _add(self, event: Json) -> Iterator[Json]:
        name = event["delta"]["type"]
        if name not in DELTAS:
            return
        kind, key = DELTAS[name]
        if kind != "tool_use" and kind != self._prose:
            yield from self._start({"type": kind, key: ""})
            self._prose = kind
        index = self._calls.get(event["index"]) if kind == "tool_use" else self._count - 1
        if index is not None:
            yield event | {"index": index}
        if index == event["index"]:
            self._sound = _DELTA_START % (index, name.encode())

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop_prose()
        yield {"type": "content_block_start", "index": self._count, "content_block": block}
        self._count += 1

    def _stop_prose(self) -> Iterator[Json]:
        index = self._count - 1
        if self._prose == "thinking":
            delta = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if self._prose:
            yield {"type": "content_block_stop", "index": index}
        self._prose = None

    def _missing_start(self) -> Json:
        """llama-server sends none if the first token is only part of a character."""
        message: Json = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "content": [],
            "model": self._body.get("model"),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        return {"type": "message_start", "message": message}


def whole_message(events: Iterable[Json]) -> Json:
    """The message that a mended stream adds up to."""
    message: Json = {}
    blocks: list[tuple[Json, list[str]]] = []
    for event in events:
        if event["type"] == "message_start":
            message = event["message"]
        elif event["type"] == "content_block_start":
            blocks.append((event["content_block"], []))
        elif event["type"] == "message_delta":
            message = message | event["delta"] | {"usage": message["usage"] | event["usage"]}
        elif event["type"] == "content_block_delta" and event["delta"]["type"] in DELTAS:
            _, key = DELTAS[event["delta"]["type"]]
            blocks[event["index"]][1].append(event["delta"][key])
    return message | {"content": [_whole_block(block, "".join(texts)) for block, texts in blocks]}


def _whole_block(block: Json, text: str) -> Json:
    if block["type"] == "text":
        return block | {"text": text}
    if block["type"] == "thinking":
        return block | {"thinking": text, "signature": ""}
    try:
        return block | {"input": orjson.loads(text)}
    except orjson.JSONDecodeError:
        return block  # it was cut, and `stop_reason` says so
