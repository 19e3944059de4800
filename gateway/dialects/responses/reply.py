"""An answer as a response, or as the events of one, with the numbers that the SDKs rely on."""

import secrets
import time
from collections.abc import Iterator, Mapping

from gateway.core.types import Json
from gateway.dialects.answer import Channel
from gateway.dialects.responses.calls import CallItem
from gateway.dialects.responses.tools import Tool
from gateway.dialects.translation import ReplyTranslator

_EVENTS = {Channel.REASONING: "response.reasoning_text", Channel.TEXT: "response.output_text"}
_ID_PREFIXES = {Channel.REASONING: "rs", Channel.TEXT: "msg"}
PROGRESS_PIECES = 64  # of a call that has no events of its own, between two signs that it is being written


class ResponseReply(ReplyTranslator):
    """Translates an answer for the Responses API. Its items are done only once it is verified."""

    def __init__(self, tools: Mapping[str, Tool], echo: Json) -> None:
        super().__init__()
        self._tools, self._echo = tools, echo
        self._id, self._created, self._completed = secrets.token_hex(16), int(time.time()), 0
        # How events refer to each item, in their order. A call is under its index.
        self._places: dict[Channel | int, Json] = {}
        self._items: dict[int, CallItem] = {}
        self._waiting: int | None = None  # a call that has not been announced yet
        self._sequence = -1

    def _add(self, channel: Channel, text: str) -> Iterator[Json]:
        if channel not in self._places:
            yield from self._place(channel, f"{_ID_PREFIXES[channel]}_{self._id}")
            self._places[channel]["content_index"] = 0
            yield self._added(channel, self._prose(channel, ""))
            if channel is Channel.TEXT:
                yield self._event("response.content_part.added", **self._places[channel], part=_text_part(""))
        place = self._places[channel]
        yield self._event(f"{_EVENTS[channel]}.delta", **place, delta=text, **_scores(channel))

    def _add_arguments(self, index: int, text: str) -> Iterator[Json]:
        call = self._calls[index]
        if index not in self._places:
            yield from self._place(index, item_id := f"fc_{self._id}_{index}")
            tool = self._tools.get(call.name) or Tool(call.name, None, {})
            self._items[index], self._waiting = CallItem(item_id, call, tool), index
        events = self._items[index].more(text)
        if self._waiting == index and (opening := self._items[index].opening):
            self._waiting = None
            yield self._added(index, opening)
        elif self._waiting == index and len(call.fragments) % PROGRESS_PIECES == 0:
            yield self._progress("response.in_progress")  # agents give up on a stream of only pings
        yield from self._placed(index, events)

    def _close(self) -> Iterator[Json]:
        yield from self._catch_up()
        response = self.whole()
        for (key, place), item in zip(self._places.items(), response["output"], strict=True):
            if isinstance(key, Channel):
                yield from self._end_prose(key, *item["content"])
            elif item["status"] == "incomplete":
                continue
            else:
                yield from self._placed(key, self._items[key].done(item))
            yield self._event("response.output_item.done", output_index=place["output_index"], item=item)
        yield self._event(f"response.{response['status']}", response=response)

    def whole(self) -> Json:
        output = [self._item(key) | {"status": "completed"} for key in self._places]
        prompt, cached, generated, *_ = self._usage
        usage = {
            "input_tokens": prompt,
            "output_tokens": generated,
            "total_tokens": prompt + generated,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},  # llama-server does not count them apart
        }
        response = self._response() | {"output": output, "usage": usage}
        if not self.cut:
            self._completed = self._completed or int(time.time())
            response["completed_at"] = self._completed
            return response | {"status": "completed", "incomplete_details": None}
        output[-1:] = [item | {"status": "incomplete"} for item in output[-1:]]
        return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}

    def _place(self, key: Channel | int, item_id: str) -> Iterator[Json]:
        yield from self._catch_up()
        self._places[key] = {"item_id": item_id, "output_index": len(self._places)}

    def _added(self, key: Channel | int, item: Json) -> Json:
        index, item = self._places[key]["output_index"], item | {"status": "in_progress"}
        return self._event("response.output_item.added", output_index=index, item=item)

    def _catch_up(self) -> Iterator[Json]:
        """What must come before the next item, or before the end."""
        if self._sequence < 0:
            yield from map(self._progress, ("response.created", "response.in_progress"))
        if self._waiting is not None:
            yield self._added(self._waiting, self._items[self._waiting].whole())
            self._waiting = None

    def _progress(self, name: str) -> Json:
        return self._event(name, response=self._response() | {"status": "in_progress", "output": []})

    def _placed(self, index: int, events: list[Json]) -> Iterator[Json]:
        for event in events:
            self._sequence += 1
            event.update(self._places[index], sequence_number=self._sequence)
            yield event

    def _end_prose(self, channel: Channel, part: Json) -> Iterator[Json]:
        place = self._places[channel]
        yield self._event(f"{_EVENTS[channel]}.done", **place, text=part["text"], **_scores(channel))
        if channel is Channel.TEXT:
            yield self._event("response.content_part.done", **place, part=part)

    def _event(self, name: str, /, **fields: object) -> Json:
        self._sequence += 1
        return {"type": name, **fields, "sequence_number": self._sequence}

    def _response(self) -> Json:
        about = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created}
        about |= {"model": self._head.get("model")} | self._echo
        return about if self.stored else about | {"store": False}

    def _item(self, key: Channel | int) -> Json:
        if isinstance(key, Channel):
            return self._prose(key, "".join(self._texts[key]))
        return self._items[key].whole()

    def _prose(self, channel: Channel, text: str) -> Json:
        own = self._places[channel]["item_id"]
        if channel is Channel.TEXT:
            content = [_text_part(text)] if text else []
            return {"type": "message", "id": own, "role": "assistant", "content": content}
        content = [{"type": "reasoning_text", "text": text}] if text else []
        return {"type": "reasoning", "id": own, "summary": [], "content": content, "encrypted_content": ""}


def _text_part(text: str) -> Json:
    return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}


def _scores(channel: Channel) -> Json:
    return {"logprobs": []} if channel is Channel.TEXT else {}
