"""What a chat template loops over. llama-server takes quadratic time for each such loop."""

from operator import gt
from typing import Any, NamedTuple

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.conversation import MAX_MESSAGES
from gateway.wire.structure import punctuation

# Each of these takes about as long to render as MAX_MESSAGES.
MAX_ARGUMENTS, MAX_TOOL_OBJECTS = 20_000, 10_000
LEAST_BYTES = 30_000  # of a chat that passes any of these


class Loops(NamedTuple):
    messages: int  # a tool call counts as two
    arguments: int  # of all calls
    tool_objects: int

    @property
    def are_too_many(self) -> bool:
        return any(map(gt, self, (MAX_MESSAGES, MAX_ARGUMENTS, MAX_TOOL_OBJECTS)))

    def check(self) -> None:
        if self.messages > MAX_MESSAGES:
            raise _too_many(f"{MAX_MESSAGES:,} messages, and a tool call counts as two", "messages")
        if self.arguments > MAX_ARGUMENTS:
            raise _too_many(f"{MAX_ARGUMENTS:,} arguments in all of its tool calls", "messages")
        if self.tool_objects > MAX_TOOL_OBJECTS:
            raise _too_many(f"{MAX_TOOL_OBJECTS:,} JSON objects, such as properties", "tools")


def count_messages(history: list[Json]) -> int:
    return len(history) + 2 * len(_calls(history))


def loops(body: Json) -> Loops:
    """Of a chat that has been read."""
    history = body["messages"]
    arguments = sum(_count_keys(call["function"]["arguments"]) for call in _calls(history))
    objects = sum(marks.count(b"{") for marks in punctuation(orjson.dumps(body.get("tools"))))
    return Loops(count_messages(history), arguments, objects)


def _calls(history: list[Json]) -> list[Json]:
    return [call for message in history for call in message.get("tool_calls", ())]


def _count_keys(arguments: Any) -> int:
    parsed = orjson.loads(arguments) if isinstance(arguments, str) else arguments
    return len(parsed) if isinstance(parsed, dict) else 0


def _too_many(most: str, param: str) -> GatewayError:
    return GatewayError(Code.REQUEST_TOO_LARGE, f"`{param}` may hold at most {most}", param=param)
