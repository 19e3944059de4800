"""A tool call as an item of a response, and the events in which that item is written."""

from collections.abc import Iterator

from gateway.core.types import Json
from gateway.dialects.answer import ToolCall
from gateway.dialects.custom_tools import FreeText
from gateway.dialects.responses.tools import BUILT_IN, SEARCH, Tool

# By the kind of tool: the events that carry a call's text, and the key of that text. The API has no others.
_FLOWING = {
    "function": ("response.function_call_arguments", "arguments"),
    "custom": ("response.custom_tool_call_input", "input"),
    "shell": ("response.shell_call_command", "commands"),
    "apply_patch": ("response.apply_patch_call_operation_diff", "diff"),
}


class CallItem:
    """One call. Its events lack their place in the response, which the reply adds."""

    def __init__(self, item_id: str, call: ToolCall, tool: Tool) -> None:
        self._id, self._call, self._tool = item_id, call, tool
        self._events, self._key = _FLOWING.get(tool.kind, ("", ""))
        self._text, self._commands = FreeText(self._key), 0
        self.opening: Json | None = None  # the item before its text, once that is known and can flow
        if tool.kind in ("function", "custom"):
            self.opening = self.whole() | {self._key: ""}
        elif tool.kind == "shell":
            self.opening = self.whole() | {"action": {"commands": []}}

    def whole(self) -> Json:
        call, tool = self._call, self._tool
        item = {"id": self._id, "call_id": f"call_{call.id}"}
        if tool.kind in BUILT_IN:
            arguments = ({"type": "exec", "env": {}} if tool.kind == "local_shell" else {}) | call.parsed
            item |= {"execution": "client"} if tool.kind == SEARCH else {}
            return {"type": f"{tool.kind}_call", **item, BUILT_IN[tool.kind]: arguments}
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return {"type": "custom_tool_call", **item, "input": FreeText().feed(call.arguments)}
        return {"type": "function_call", **item, "arguments": call.arguments}

    def more(self, piece: str) -> list[Json]:
        """The events for more of its arguments. There are none before it has an `opening`."""
        if self._tool.kind == "shell":
            return list(self._more_commands(piece))
        if self._events and self._tool.kind != "function":
            had_begun, piece = self._text.head, self._text.feed(piece)
            if not (self.opening or had_begun) and self._text.head:
                operation = ToolCall("", [self._text.head, '"}']).parsed
                if operation.keys() >= {"type", "path"}:  # a patch's diff can flow only after these
                    self.opening = self.whole() | {"operation": operation}
        return [{"type": f"{self._events}.delta", "delta": piece}] if piece and self.opening else []

    def done(self, item: Json) -> list[Json]:
        """The events that end its text."""
        event: Json = {"type": f"{self._events}.done"}
        if self._tool.kind == "shell":
            commands = item["action"]["commands"] if self._commands and item["action"] else ()
            return [event | {"command_index": at, "command": each} for at, each in enumerate(commands)]
        if self._tool.kind == "apply_patch" and self.opening:
            return [event | {"diff": item["operation"].get("diff", "")}]
        return [event | {"name": item["name"], self._key: item[self._key]}] if self.opening else []

    def _more_commands(self, piece: str) -> Iterator[Json]:
        text = self._text.feed(piece)
        while self._text.head:
            at = self._text.index
            if at == self._commands:
                self._commands += 1
                yield {"type": f"{self._events}.added", "command_index": at, "command": ""}
            if text:
                yield {"type": f"{self._events}.delta", "command_index": at, "delta": text}
            if not self._text.advance():
                return
            text = self._text.feed("")
