"""An answer as a response, or as the events of one, with the numbers that the SDKs rely on."""

import secrets
import time
from collections.abc import Iterator, Mapping

from gateway.core.types import Json
from gateway.dialects.answer import Channel
from gateway.dialects.custom_tools import FreeText
from gateway.dialects.responses.tools import BUILT_IN, SEARCH, Tool
from gateway.dialects.translation import ReplyTranslator

_EVENTS = {Channel.REASONING: "response.reasoning_text", Channel.TEXT: "response.output_text"}
_ID_PREFIXES = {Channel.REASONING: "rs", Channel.TEXT: "msg"}
# By the type of a call's item: its events, and the key of its text. Other calls come whole.
_CALLS = {
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponseReply(ReplyTranslator):
    """Translates an answer for the Responses API. Its items are done only once it is verified."""

    def __init__(self, tools: Mapping[str, Tool], echo: Json) -> None:
        super().__init__()
        self._tools, self._echo = tools, echo
        self._id, self._created, self._completed = secrets.token_hex(16), int(time.time()), 0
        # How events refer to each item, in their order. A call is under its index.
        self._places: dict[Channel | int, Json] = {}
        self._free_texts: dict[int, FreeText] = {}
        self._waiting: int | None = None  # a call that is announced only once it is whole
        self._sequence = -1

    def _add(self, channel: Channel, text: str) -> Iterator[Json]:
        if channel not in self._places:
            yield from self._place(channel, f"{_ID_PREFIXES[channel]}_{self._id}")
            self._places[channel]["content_index"] = 0
            yield self._added(channel, self._prose(channel, ""))
            if channel is Channel.TEXT:
                yield self._event("response.content_part.added", **self._places[channel], part=_text_part(""))
        yield self._event(
            f"{_EVENTS[channel]}.delta", **self._places[channel], delta=text, **_scores(channel)
        )

    def _add_arguments(self, index: int, text: str) -> Iterator[Json]:
        kind = f"{self._tool(index).kind.replace('custom', 'custom_tool')}_call"
        if index not in self._places:
            yield from self._place(index, f"fc_{self._id}_{index}")
            if kind in _CALLS:
                yield self._added(index, self._call(index) | {_CALLS[kind][1]: ""})
            else:
                self._waiting = index
        if kind == "custom_tool_call":
            text = self._free_texts.setdefault(index, FreeText()).feed(text)
        if text and kind in _CALLS:
            yield self._event(f"{_CALLS[kind][0]}.delta", **self._places[index], delta=text)

    def _close(self) -> Iterator[Json]:
        yield from self._catch_up()
        response = self.whole()
        for place, item in zip(self._places.values(), response["output"], strict=True):
            if "call_id" not in item:
                yield from self._end_prose(item)
            elif item["status"] == "incomplete":
                continue
            elif item["type"] in _CALLS:
                events, key = _CALLS[item["type"]]
                yield self._event(f"{events}.done", **place, name=item["name"], **{key: item[key]})
            yield self._event("response.output_item.done", output_index=place["output_index"], item=item)
        yield self._event(f"response.{response['status']}", response=response)

    def whole(self) -> Json:
        items = (
            self._prose(key, "".join(self._texts[key])) if isinstance(key, Channel) else self._call(key)
            for key in self._places
        )
        output = [item | {"status": "completed"} for item in items]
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
            return response | {
                "status": "completed",
                "incomplete_details": None,
                "completed_at": self._completed,
            }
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
        for name in ("response.created", "response.in_progress") if self._sequence < 0 else ():
            yield self._event(name, response=self._response() | {"status": "in_progress", "output": []})
        if self._waiting is not None:
            yield self._added(self._waiting, self._call(self._waiting))
            self._waiting = None

    def _end_prose(self, item: Json) -> Iterator[Json]:
        channel = Channel.TEXT if item["type"] == "message" else Channel.REASONING
        place, (part,) = self._places[channel], item["content"]
        yield self._event(f"{_EVENTS[channel]}.done", **place, text=part["text"], **_scores(channel))
        if channel is Channel.TEXT:
            yield self._event("response.content_part.done", **place, part=part)

    def _event(self, name: str, /, **fields: object) -> Json:
        self._sequence += 1
        return {"type": name, **fields, "sequence_number": self._sequence}

    def _response(self) -> Json:
        about = {"created_at": self._created, "model": self._head.get("model")} | self._echo
        return (
            {"id": f"resp_{self._id}", "object": "response"}
            | about
            | ({} if self.stored else {"store": False})
        )

    def _prose(self, channel: Channel, text: str) -> Json:
        own = self._places[channel]["item_id"]
        if channel is Channel.TEXT:
            content = [_text_part(text)] if text else []
            return {"type": "message", "id": own, "role": "assistant", "content": content}
        content = [{"type": "reasoning_text", "text": text}] if text else []
        return {"type": "reasoning", "id": own, "summary": [], "content": content, "encrypted_content": ""}

    def _tool(self, index: int) -> Tool:
        return self._tools.get(name := self._calls[index].name) or Tool(name, None, {})

    def _call(self, index: int) -> Json:
        call, tool = self._calls[index], self._tool(index)
        item = {"id": self._places[index]["item_id"], "call_id": f"call_{call.id}"}
        if tool.kind in BUILT_IN:
            arguments = ({"type": "exec", "env": {}} if tool.kind == "local_shell" else {}) | call.parsed
            item |= {"execution": "client"} if tool.kind == SEARCH else {}
            return {"type": f"{tool.kind}_call", **item, BUILT_IN[tool.kind]: arguments}
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return {"type": "custom_tool_call", **item, "input": FreeText().feed(call.arguments)}
        return {"type": "function_call", **item, "arguments": call.arguments}


def _text_part(text: str) -> Json:
    return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}


def _scores(channel: Channel) -> Json:
    return {"logprobs": []} if channel is Channel.TEXT else {}
