"""The output items of a Responses stream, with the numbers and closing events that the SDKs rely on."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.core.types import Json
from gateway.dialects.typed import Mender

TERMINAL = ("response.completed", "response.incomplete")
# The type of item that each delta adds to.
DELTAS = {
    "response.output_text.delta": "message",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_DELTA_OF = {kind: name for name, kind in DELTAS.items()}
_OPENING = ("response.created", "response.in_progress")


@dataclass(slots=True)
class _Item:
    head: Json  # its type and ids, and a call's name
    place: Json  # how events refer to it
    texts: list[str] = field(default_factory=list)

    def whole(self, status: str) -> Json:
        text, kind = "".join(self.texts), self.head["type"]
        if kind == "function_call":
            return self.head | {"status": status, "arguments": text}
        content = [_part(kind, text)] if text else []
        if kind == "message":
            return self.head | {"status": status, "role": "assistant", "content": content}
        return self.head | {"status": status, "summary": [], "content": content, "encrypted_content": ""}


class Output(Mender):
    """Items are known by their type and not their id, which changes with the backend.

    All of them close at the end: an agent runs a call once it is done, which must wait for verification.
    """

    def __init__(self, body: Json) -> None:
        self._body = body
        self._response: Json = {}
        self._items: list[_Item] = []
        self._latest: dict[str, _Item] = {}  # by type
        self._sequence = 0

    def take(self, event: Json) -> Iterator[Json]:
        for mended in self._mended(event):
            mended["sequence_number"] = self._sequence
            self._sequence += 1
            yield mended

    def _mended(self, event: Json) -> Iterator[Json]:
        name = event.get("type", "")
        if not self._response:
            yield from self._begin(event.get("response") or {})
        if name in DELTAS:
            if DELTAS[name] not in self._latest:
                yield from self._open({"type": DELTAS[name], "id": event["item_id"]})
            yield self._add(self._latest[DELTAS[name]], event["delta"])
        elif name == "response.output_item.added" and event["item"]["type"] == "function_call":
            yield from self._open(event["item"])
        elif name in TERMINAL:
            response = event["response"]
            yield from self._catch_up(response["output"])
            for item in self._items:
                yield from self._close(item, self._status(item, response))
            output = [item.whole(self._status(item, response)) for item in self._items]
            whole = {"output": output, "usage": _detailed(response.get("usage") or {})}
            yield {"type": name, "response": response | self._response | whole}

    def _begin(self, given: Json) -> Iterator[Json]:
        """llama-server opens no response if the first token is only part of a character."""
        self._response = {
            "id": given.get("id") or f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": given.get("created_at") or int(time.time()),
            "model": given.get("model") or self._body.get("model"),
            "parallel_tool_calls": self._body.get("parallel_tool_calls") is not False,
            "tool_choice": given.get("tool_choice") or self._body.get("tool_choice") or "auto",
            "tools": given.get("tools") or self._body.get("tools") or [],
        }
        for name in _OPENING:
            yield {"type": name, "response": self._response | {"status": "in_progress", "output": []}}

    def _open(self, given: Json) -> Iterator[Json]:
        kind = given["type"]
        head = {"type": kind, "id": given.get("id") or given["call_id"]}
        place = {"item_id": head["id"], "output_index": len(self._items)}
        if kind == "function_call":
            head |= {"call_id": given["call_id"], "name": given["name"]}
        else:
            place["content_index"] = 0
        item = self._latest[kind] = _Item(head, place)
        self._items.append(item)
        added = {"output_index": place["output_index"], "item": item.whole("in_progress")}
        yield {"type": "response.output_item.added", **added}
        if kind == "message":
            yield {"type": "response.content_part.added", **place, "part": _part(kind, "")}

    def _add(self, item: _Item, text: str) -> Json:
        item.texts.append(text)
        event = {"type": _DELTA_OF[item.head["type"]], **item.place, "delta": text}
        if item.head["type"] == "message":
            event["logprobs"] = []
        return event

    def _catch_up(self, output: list[Json]) -> Iterator[Json]:
        """llama-server sends no delta for what its parser held back until the end.

        An answer with a call gets nothing more: verification saw only the deltas.
        """
        if "function_call" in self._latest:
            return
        for final in output:
            kind, text = final["type"], "".join(part["text"] for part in final.get("content") or ())
            if text and kind not in self._latest:
                yield from self._open(final)
            sent = "".join(self._latest[kind].texts) if text else ""
            if text.startswith(sent) and text != sent:
                yield self._add(self._latest[kind], text[len(sent) :])

    def _close(self, item: _Item, status: str) -> Iterator[Json]:
        kind, text, place = item.head["type"], "".join(item.texts), item.place
        if kind == "function_call":
            call = {"name": item.head["name"], "arguments": text}
            yield {"type": "response.function_call_arguments.done", **place, **call}
        elif kind == "reasoning":
            yield {"type": "response.reasoning_text.done", **place, "text": text}
        else:
            yield {"type": "response.output_text.done", **place, "text": text, "logprobs": []}
            yield {"type": "response.content_part.done", **place, "part": _part(kind, text)}
        done = {"output_index": place["output_index"], "item": item.whole(status)}
        yield {"type": "response.output_item.done", **done}

    def _status(self, item: _Item, response: Json) -> str:
        return str(response["status"]) if item is self._items[-1] else "completed"


def _detailed(usage: Json) -> Json:
    """The API requires counts that llama-server does not keep. Its reasoning is within `output_tokens`."""
    read = {"cached_tokens": 0, "cache_write_tokens": 0} | (usage.get("input_tokens_details") or {})
    written = {"reasoning_tokens": 0} | (usage.get("output_tokens_details") or {})
    return usage | {"input_tokens_details": read, "output_tokens_details": written}


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
