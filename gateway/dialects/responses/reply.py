"""An answer as a response, or as the events of one, with the numbers that the SDKs rely on."""

import secrets
import time
from collections.abc import Iterator, Mapping

import orjson

from gateway.core.types import Json
from gateway.dialects.answer import Channel
from gateway.dialects.responses.tools import Tool
from gateway.dialects.translation import ReplyTranslator, parsed_arguments

_EVENTS = {Channel.REASONING: "response.reasoning_text", Channel.TEXT: "response.output_text"}
_ID_PREFIXES = {Channel.REASONING: "rs", Channel.TEXT: "msg"}
# By the type of a call's item: its events, and the key of its text.
_CALLS = {
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponseReply(ReplyTranslator):
    """Translates an answer for the Responses API. Its items are done only once it is verified."""

    def __init__(self, tools: Mapping[str, Tool], echo: Json) -> None:
        super().__init__()
        self._tools, self._echo = tools, echo
        self._id, self._created = secrets.token_hex(16), int(time.time())
        self._places: dict[Channel, Json] = {}  # how events refer to the items of prose, in their order
        self._sequence = -1

    def _add(self, channel: Channel, text: str) -> Iterator[Json]:
        if channel not in self._places:
            yield from self._begin()
            index, item_id = len(self._places), f"{_ID_PREFIXES[channel]}_{self._id}"
            place = self._places[channel] = {"item_id": item_id, "output_index": index, "content_index": 0}
            item = self._prose(channel, "") | {"status": "in_progress"}
            yield self._event("response.output_item.added", output_index=index, item=item)
            if channel is Channel.TEXT:
                yield self._event("response.content_part.added", **place, part=_text_part(""))
        yield self._event(
            f"{_EVENTS[channel]}.delta", **self._places[channel], delta=text, **_scores(channel)
        )

    def _close(self) -> Iterator[Json]:
        yield from self._begin()
        response = self._whole()
        for index, item in enumerate(response["output"]):
            yield from self._send_call(item, index) if "call_id" in item else self._end_prose(item)
            yield self._event("response.output_item.done", output_index=index, item=item)
        yield self._event(f"response.{response['status']}", response=response)

    def _whole(self) -> Json:
        prose = [self._prose(channel, "".join(self._texts[channel])) for channel in self._places]
        output = [item | {"status": "completed"} for item in (*prose, *map(self._call, self._calls()))]
        prompt, cached, generated, *_ = self._usage
        usage = {
            "input_tokens": prompt,
            "output_tokens": generated,
            "total_tokens": prompt + generated,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},  # llama-server does not count them apart
        }
        response = self._response() | {"output": output, "usage": usage}
        if not self._cut:
            now = int(time.time())
            return response | {"status": "completed", "incomplete_details": None, "completed_at": now}
        output[-1:] = [item | {"status": "incomplete"} for item in output[-1:]]
        return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}

    def _begin(self) -> Iterator[Json]:
        for name in ("response.created", "response.in_progress") if self._sequence < 0 else ():
            yield self._event(name, response=self._response() | {"status": "in_progress", "output": []})

    def _end_prose(self, item: Json) -> Iterator[Json]:
        channel = Channel.TEXT if item["type"] == "message" else Channel.REASONING
        place, (part,) = self._places[channel], item["content"]
        yield self._event(f"{_EVENTS[channel]}.done", **place, text=part["text"], **_scores(channel))
        if channel is Channel.TEXT:
            yield self._event("response.content_part.done", **place, part=part)

    def _send_call(self, item: Json, index: int) -> Iterator[Json]:
        if item["type"] not in _CALLS:  # a search has no events of its own
            begun = item | {"status": "in_progress"}
            yield self._event("response.output_item.added", output_index=index, item=begun)
            return
        (events, key), place = _CALLS[item["type"]], {"item_id": item["id"], "output_index": index}
        begun = item | {"status": "in_progress", key: ""}
        yield self._event("response.output_item.added", output_index=index, item=begun)
        yield self._event(f"{events}.delta", **place, delta=item[key])
        yield self._event(f"{events}.done", **place, name=item["name"], **{key: item[key]})

    def _event(self, name: str, /, **fields: object) -> Json:
        self._sequence += 1
        return {"type": name, **fields, "sequence_number": self._sequence}

    def _response(self) -> Json:
        about = {"created_at": self._created, "model": self._head.get("model")}
        return {"id": f"resp_{self._id}", "object": "response"} | about | self._echo

    def _prose(self, channel: Channel, text: str) -> Json:
        own = self._places[channel]["item_id"]
        if channel is Channel.TEXT:
            content = [_text_part(text)] if text else []
            return {"type": "message", "id": own, "role": "assistant", "content": content}
        content = [{"type": "reasoning_text", "text": text}] if text else []
        return {"type": "reasoning", "id": own, "summary": [], "content": content, "encrypted_content": ""}

    def _call(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        tool = self._tools.get(name) or Tool(name, None, {})
        item = {"id": f"fc_{call['id']}", "call_id": f"call_{call['id']}"}
        if tool.is_search:
            found = parsed_arguments(call)
            return {"type": "tool_search_call", **item, "execution": "client", "arguments": found}
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.is_custom:
            return {"type": "custom_tool_call", **item, "input": _free_text(arguments)}
        return {"type": "function_call", **item, "arguments": arguments}


def _text_part(text: str) -> Json:
    return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}


def _scores(channel: Channel) -> Json:
    return {"logprobs": []} if channel is Channel.TEXT else {}


def _free_text(arguments: str) -> str:
    try:
        return str(orjson.loads(arguments)["input"])
    except (orjson.JSONDecodeError, LookupError, TypeError):
        return ""  # it was cut, and its status says so
