"""What the APIs that are translated to chat completions and back have in common.

llama-server does the same with them, but loses schemas, seeds, tools and images on the way.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Channel
from gateway.dialects.chat import whole_calls
from gateway.wire import sse

_NOTHING: Json = {}
# A refusal would end an agent's conversation for good, since every later turn holds the tool's result.
UNREAD_FILE = "[A file was returned here, but this model can read only its text. Extract that.]"


@dataclass
class ChatTools:
    """A request's tools as chat functions."""

    functions: list[Json] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # what the client calls each one's schema
    dropped: list[str] = field(default_factory=list)  # tools that the API's vendor would run

    def add(self, name: str, tool: Json, schema: object, param: str, strict: bool) -> None:
        self.names[f"tools[{len(self.functions)}].function.parameters"] = param
        function = {"name": name, "description": tool.get("description"), "parameters": schema}
        self.functions.append({"type": "function", "function": function | {"strict": strict}})

    def drop(self, tool: Json) -> None:
        self.dropped.append(str(tool.get("name") or tool.get("type")))


class ReplyTranslator(ABC):
    """Translates a chat's answer for another API. Tool calls wait until the end has verified them."""

    def __init__(self) -> None:
        self._head: Json = _NOTHING  # the first event
        self._texts: defaultdict[Channel, list[str]] = defaultdict(list)
        self._call_deltas: list[Json] = []
        self._finish: Json = _NOTHING  # the choice that ended it
        self._usage = Usage()

    def relay(self, events: bytes) -> bytes:
        """Takes whole events and gives whole events."""
        decoded = decoded_events(events.removesuffix(sse.DONE))
        said = [each for event in decoded for each in self._take(event)]
        return b"".join([sse.encode(each, each["type"]) for each in said])

    def ending(self) -> bytes:
        return b"".join(sse.encode(each, each["type"]) for each in self._close())

    def whole(self, response: bytes) -> Json:
        for _ in self._take(orjson.loads(response)):
            pass
        return self._whole()

    @abstractmethod
    def _add(self, channel: Channel, text: str) -> Iterator[Json]:
        """The events for more text or reasoning."""

    @abstractmethod
    def _close(self) -> Iterator[Json]:
        """The calls and the last events."""

    @abstractmethod
    def _whole(self) -> Json: ...

    @property
    def _cut(self) -> bool:
        return self._finish.get("finish_reason") == "length"

    def _calls(self) -> list[Json]:
        return whole_calls(self._call_deltas)

    def _take(self, event: Json) -> Iterator[Json]:
        self._head = self._head or event
        if event.get("usage") or (not self._usage.prompt and "timings" in event):
            self._usage = _usage(event)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or choice.get("message") or _NOTHING
            if text := delta.get("reasoning_content"):
                self._texts[Channel.REASONING].append(text)
                yield from self._add(Channel.REASONING, text)
            if text := delta.get("content"):
                self._texts[Channel.TEXT].append(text)
                yield from self._add(Channel.TEXT, text)
            if calls := delta.get("tool_calls"):
                self._call_deltas += [{"index": at} | call for at, call in enumerate(calls)]
            if choice.get("finish_reason"):
                self._finish = choice


class Translation(NamedTuple):
    body: Json  # a chat request
    names: Mapping[str, str]  # what the client calls its fields
    dropped: list[str]
    reply: ReplyTranslator


def decoded_events(events: bytes) -> list[Json]:
    try:
        return sse.decode_all(events)
    except ValueError:
        raise GatewayError(Code.BACKEND_FAILED, "the backend sent a broken event") from None


def renamed(error: GatewayError, names: Mapping[str, str]) -> GatewayError:
    """The error, about the field that the client sent and not the one that it became."""
    param = error.details.get("param") or ""
    if param not in names:
        return error
    message = error.message.replace(f"`{param}`", f"`{names[param]}`")
    return GatewayError(error.code, message, **(error.details | {"param": names[param]}))


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def now_callable(name: str) -> str:
    return f"The tool {name} can now be called."


def parsed_arguments(call: Json) -> object:
    try:
        return orjson.loads(call["function"]["arguments"])
    except orjson.JSONDecodeError:
        return {}  # it was cut, and the answer says so


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _usage(event: Json) -> Usage:
    """From the last event's report or, before that, from the timings that come with a token."""
    usage, timings = event.get("usage") or _NOTHING, event.get("timings") or _NOTHING
    prompt = usage.get("prompt_tokens", timings.get("prompt_n", 0) + timings.get("cache_n", 0))
    return Usage(prompt, max(prompt - timings.get("prompt_n", prompt), 0), usage.get("completion_tokens", 0))
