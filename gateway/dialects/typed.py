"""What Anthropic's Messages and OpenAI's Responses share: events named by type, and mixed lists of tools."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.dialects.constraints import Site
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
        """It may be made before `read`, so it looks into `body` only once events come."""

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

    def _offer(self, body: Json, key: str, strict: bool, only: list[str] | None) -> dict[str, Site]:
        """Leaves in the body the functions that may be called. `key` holds a function's schema.

        llama-server overlooks a choice among the tools, so it is offered the chosen ones alone.
        """
        sites: dict[str, Site] = {}
        for at, tool in enumerate(objects(body, "tools")):
            if tool.get("type") not in self.function_types:
                continue
            name = required(tool, "name", str, f"tools[{at}].name")
            if name in sites:
                raise invalid("two tools have the same name", "tools")
            if tool.get(key) is None:
                tool[key] = {"type": "object", "properties": {}}
            if tool.get("description") is None:
                tool["description"] = ""  # some builds fail on its absence
            verified = strict if tool.get("strict") is None else tool["strict"] is True
            sites[name] = Site(tool, key, f"tools[{at}].{key}", verified)
        if only is not None:
            sites = {name: sites[name] for name in only if name in sites}
        body.pop("tools", None)
        if sites:
            body["tools"] = [site.holder for site in sites.values()]
        return sites


def drop_nulls(body: Json) -> None:
    """Clients send null for absent, and llama-server's converters test only for presence."""
    for key in [key for key, value in body.items() if value is None]:
        del body[key]
