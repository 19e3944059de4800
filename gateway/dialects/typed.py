"""What Anthropic's Messages and OpenAI's Responses share: events named by type, and mixed lists of tools."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.base import Generative, Send
from gateway.dialects.constraints import Site, completed
from gateway.dialects.fields import objects, required
from gateway.wire import sse


class Mender(ABC):
    """Makes one request's stream well-formed, whatever llama-server or a resume left out or repeated.

    Mending a mended stream changes nothing, so a front may do it again after a node.
    """

    def mend(self, events: bytes) -> bytes:
        """Takes whole events and gives whole events."""
        return b"".join(
            sse.encode(mended, mended["type"])
            for event in sse.decode_all(events)
            for mended in self.take(event)
        )

    @abstractmethod
    def take(self, event: Json) -> Iterator[Json]:
        """The events that the client gets for this one."""


class TypedStream(Generative):
    function_types: tuple[str | None, ...]  # of the tools that a local model can be offered

    @abstractmethod
    def mender(self, body: Json) -> Mender:
        """For a body that has been `read`."""

    def mending(self, body: Json, send: Send) -> Send:
        mend = self.mender(body).mend

        def send_mended(events: bytes) -> None:
            if mended := mend(events):
                send(mended)

        return send_mended

    def encode(self, event: Json) -> bytes:
        return sse.encode(event, event["type"])

    def unoffered(self, body: Json) -> list[str]:
        """The tools that `read` will drop, such as those that the API's vendor runs itself."""
        tools = objects(body, "tools")
        return [
            str(tool.get("name") or tool.get("type"))
            for tool in tools
            if tool.get("type") not in self.function_types
        ]

    def _offer(
        self, body: Json, key: str, strict: bool, only: list[str] | None
    ) -> tuple[Json, dict[str, Site]]:
        """The body with only the functions that may be called. `key` holds a function's schema.

        llama-server overlooks a choice among the tools, so it is offered the chosen ones alone.
        """
        tools, sites, names = list[Json](), {}, set()
        for at, given in enumerate(objects(body, "tools")):
            if given.get("type") not in self.function_types:
                continue
            if (name := required(given, "name", str, f"tools[{at}].name")) in names:
                raise invalid("two tools have the same name", "tools")
            names.add(name)
            if only is None or name in only:
                tool = completed(given, key)
                verified = strict if tool.get("strict") is None else tool["strict"] is True
                sites[name] = Site(tool[key], ("tools", len(tools), key), f"tools[{at}].{key}", verified)
                tools.append(tool)
        return body | {"tools": tools} if tools else without(body, "tools"), sites
