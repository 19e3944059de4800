"""OpenAI's custom tools, which take free text. A function of one string stands for each."""

import re
from collections import defaultdict

import orjson

from gateway.core.edits import without
from gateway.core.types import Json
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.translation import decoded_events, tool_call
from gateway.wire import sse

PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NEXT_STRING = re.compile(r'"\s*,\s*"')
# The whole characters at the start of a JSON string. A surrogate is whole only with its pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4})'
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))*+"
)


def description(tool: Json, param: str) -> str:
    """The model is told the format of a custom tool's text. Nothing enforces it."""
    text = optional(tool, "description", str, param) or ""
    form = optional(tool, "format", dict, param) or {}
    form = optional(form, "grammar", dict, f"{param}.format") or form
    if not form.get("definition"):
        return text
    return f"{text}\n\n`input` must follow this {form.get('syntax', '')} grammar:\n{form['definition']}"


def arguments(call: Json, param: str) -> Json:
    return {"input": optional(call, "input", str, param) or ""}


def as_function(tool: Json, param: str) -> Json:
    """A chat's tool, or the choice of one, with a function in the place of a custom one."""
    if tool.get("type") != "custom":
        return tool
    custom, param = required(tool, "custom", dict, param), f"{param}.custom"
    function: Json = {"name": required(custom, "name", str, param), "parameters": PARAMETERS, "strict": True}
    return {"type": "function", "function": function | {"description": description(custom, param)}}


def as_function_call(call: Json, param: str) -> Json:
    if call.get("type") != "custom":
        return call
    custom, param = required(call, "custom", dict, param), f"{param}.custom"
    return tool_call(call.get("id", ""), required(custom, "name", str, param), arguments(custom, param))


class FreeText:
    """Decodes the string or the list of strings under one key of a call's arguments, as they arrive."""

    def __init__(self, key: str = "input") -> None:
        self._opening, self._pending = re.compile(rf'"{key}"\s*:\s*(?:\[\s*)?"'), ""
        self.head = ""  # the arguments up to the string's first quote, once that has come
        self.index = 0  # of the string in its list

    def feed(self, piece: str) -> str:
        self._pending += piece
        if not self.head and (opening := self._opening.search(self._pending)):
            self.head, self._pending = self._pending[: opening.end()], self._pending[opening.end() :]
        if not (self.head and (whole := _CHARACTERS.match(self._pending))):
            return ""
        self._pending = self._pending[whole.end() :]
        return str(orjson.loads(f'"{whole[0]}"'))

    def advance(self) -> bool:
        """Goes on to the list's next string, if that has begun."""
        if between := self.head and _NEXT_STRING.match(self._pending):
            self._pending, self.index = self._pending[between.end() :], self.index + 1
        return bool(between)


class CustomCalls:
    """Turns the calls in a chat's answer back into those of the request's custom tools."""

    def __init__(self, request: Json) -> None:
        tools = (each.get("custom") for each in objects(request, "tools") if each.get("type") == "custom")
        self.names = {str(each.get("name")) for each in tools if isinstance(each, dict)}
        self._texts: defaultdict[tuple[int, int], FreeText] = defaultdict(FreeText)  # by choice and call

    def relay(self, events: bytes) -> bytes:
        return b"".join(
            sse.encode(self._restated(decoded_events(each)[0])) if b'"tool_calls":' in each else each
            for each in sse.split(events)
        )

    def whole(self, response: bytes) -> bytes:
        return orjson.dumps(self._restated(orjson.loads(response))) if self.names else response

    def _restated(self, event: Json) -> Json:
        for choice in event.get("choices") or ():
            calls = (choice.get("delta") or choice.get("message") or {}).get("tool_calls") or []
            for at, call in enumerate(calls):
                key, function = (choice.get("index", 0), call.get("index", at)), call.get("function") or {}
                if key in self._texts or function.get("name") in self.names:
                    text = self._texts[key].feed(function.get("arguments") or "")
                    custom = without(function, "arguments") | {"input": text}
                    calls[at] = without(call, "function") | {"type": "custom", "custom": custom}
        return event
