"""What the APIs that are translated to chat completions and back have in common.

llama-server does the same with them, but loses schemas, seeds, tools and images on the way.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Channel, ToolCalls
from gateway.wire import sse

_NOTHING: Json = {}
_CHANNELS = (("reasoning_content", Channel.REASONING), ("content", Channel.TEXT))
# A refusal would end an agent's conversation for good, since every later turn holds the tool's result.
UNREAD_FILE = "[A file was returned here, but this model can read only its text. Extract that.]"


@dataclass
class ChatTools:
    """A request's tools as chat functions."""

    declared: dict[str, tuple[Json, str]] = field(default_factory=dict)  # each function, and its `param`
    withdrawn: set[str] = field(default_factory=set)  # by the history, which may offer them again
    dropped: list[str] = field(default_factory=list)  # tools that the API's vendor would run

    def offered(self) -> tuple[Json, dict[str, str]]:
        """The chat's field, if there is a tool, and what the client calls each one's schema."""
        kept = [each for name, each in self.declared.items() if name not in self.withdrawn]
        tools = [{"type": "function", "function": function} for function, _ in kept]
        names = {f"tools[{at}].function.parameters": param for at, (_, param) in enumerate(kept)}
        return {"tools": tools} if tools else {}, names

    def add(self, name: str, description: object, schema: object, param: str, strict: bool) -> None:
        """The history may define a tool anew."""
        if name in self.declared and param.startswith("tools"):
            raise invalid("two tools have the same name", "tools")
        function = {"name": name, "description": description, "parameters": schema, "strict": strict}
        self.declared[name] = function, param
        self.withdrawn.discard(name)

    def drop(self, tool: Json) -> None:
        self.dropped.append(str(tool.get("name") or tool.get("type")))


class ReplyTranslator(ABC):
    """Translates a chat's answer for another API, as it comes.

    Agents run a call as soon as it is closed, so one that was cut or ended in an error never is.
    """

    def __init__(self) -> None:
        self._head: Json = _NOTHING  # the first event
        self._texts: defaultdict[Channel, list[str]] = defaultdict(list)
        self._calls = ToolCalls()
        self._finish: Json = _NOTHING  # the choice that ended it
        self._usage = Usage()
        self.stored = True  # unless that was asked for and failed

    def relay(self, events: bytes) -> bytes:
        """Takes whole events and gives whole events."""
        decoded = decoded_events(events.removesuffix(sse.DONE))
        said = [each for event in decoded for each in self._take(event)]
        return b"".join([sse.encode(each, each["type"]) for each in said])

    def ending(self) -> bytes:
        return b"".join(sse.encode(each, each["type"]) for each in self._close())

    def take_whole(self, response: bytes) -> None:
        for _ in self._take(orjson.loads(response)):
            pass

    @abstractmethod
    def _add(self, channel: Channel, text: str) -> Iterator[Json]:
        """The events for more text or reasoning."""

    @abstractmethod
    def _add_arguments(self, index: int, text: str) -> Iterator[Json]:
        """The events for a new call, or for more of one."""

    @abstractmethod
    def _close(self) -> Iterator[Json]:
        """The last events."""

    @abstractmethod
    def whole(self) -> Json:
        """The response, once all of the answer has been taken."""

    @property
    def cut(self) -> bool:
        return self._finish.get("finish_reason") == "length"

    def _take(self, event: Json) -> Iterator[Json]:
        self._head = self._head or event
        if event.get("usage") or (not self._usage.prompt and "timings" in event):
            self._usage = _usage(event)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or choice.get("message") or _NOTHING
            for key, channel in _CHANNELS:
                if text := delta.get(key):
                    self._texts[channel].append(text)
                    yield from self._add(channel, text)
            for at, call in enumerate(delta.get("tool_calls") or ()):
                index = self._calls.add(call, at)
                yield from self._add_arguments(index, self._calls[index].fragments[-1])
            if choice.get("finish_reason"):
                self._finish = choice


class Translation(NamedTuple):
    body: Json  # a chat request
    names: Mapping[str, str]  # what the client calls its fields
    dropped: list[str]  # tools
    left_out: Collection[str]  # the types of blocks and items, and the fields, that the model does not get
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


def as_parts(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content


def described(description: object, heading: str, value: object) -> object:
    """A tool's description, and after it a field for which a chat's tool has no place."""
    if not value or not isinstance(description, str | None):
        return description
    return f"{description or ''}\n\n{heading}: {orjson.dumps(value).decode()}".lstrip()


def now_callable(name: str) -> str:
    return f"The tool {name} can now be called."


def summary_message(summary: str) -> Json:
    return {"role": "user", "content": f"A summary of the conversation so far:\n\n{summary}"}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: object) -> Json:
    """Other APIs have the arguments as a value, or as the text of a call that was cut."""
    if not isinstance(arguments, str):
        arguments = orjson.dumps({} if arguments is None else arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _usage(event: Json) -> Usage:
    """From the last event's report or, before that, from the timings that come with a token."""
    usage, timings = event.get("usage") or _NOTHING, event.get("timings") or _NOTHING
    prompt = usage.get("prompt_tokens", timings.get("prompt_n", 0) + timings.get("cache_n", 0))
    return Usage(prompt, max(prompt - timings.get("prompt_n", prompt), 0), usage.get("completion_tokens", 0))
