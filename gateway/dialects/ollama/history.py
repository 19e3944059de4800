"""Ollama's messages and tools, in OpenAI's form."""

from collections import defaultdict, deque
from itertools import count
from typing import Any

from gateway.core.types import Json
from gateway.dialects.fields import check_most, objects, optional, placed, required, wrong
from gateway.dialects.translation import image_part, text_part, tool_call

MAX_IMAGES = 4096  # a few bytes for each would become a few hundred


def messages(request: Json) -> list[Json]:
    calls, found, images = _Calls(), [], 0
    for param, given in placed(request, "messages"):
        role = required(given, "role", str, param).lower()
        text = optional(given, "content", str, param) or ""
        images += len(optional(given, "images", list, param) or ())
        check_most(images, MAX_IMAGES, "images", "messages")
        message: Json = {"role": role, "content": content(text, given, param)}
        if thinking := optional(given, "thinking", str, param):
            message["reasoning_content"] = thinking
        if made := objects(given, "tool_calls", param):
            message["tool_calls"] = calls.made(made, f"{param}.tool_calls[]")
        if role == "tool":
            message |= calls.answered(given, param)
        found.append(message)
    return found


def content(text: str, holder: Json, within: str = "") -> str | list[Json]:
    """The text, behind the holder's images if it has any."""
    if not (images := optional(holder, "images", list, within)):
        return text
    check_most(len(images), MAX_IMAGES, "images", "images")
    if not all(type(image) is str and ":" not in image for image in images):
        raise wrong("images", "must be a list of base64 strings, without a `data:` prefix", within)
    # llama-server finds the format in the bytes, and would stop decoding at a line break.
    urls = ["data:image/*;base64," + image.replace("\r", "").replace("\n", "") for image in images]
    return [*map(image_part, urls), text_part(text)]


def tools(request: Json) -> list[Json]:
    found = []
    for param, tool in placed(request, "tools"):
        function = required(tool, "function", dict, param)
        parameters = optional(function, "parameters", dict, f"{param}.function") or {}
        found.append({"type": "function", "function": function | {"parameters": _parameters(parameters)}})
    return found


class _Calls:
    """Templates pair a result with its call by id. Ollama pairs them by name, or else by order."""

    def __init__(self) -> None:
        self._numbers = count()
        self._waiting: defaultdict[str, deque[str]] = defaultdict(deque)  # ids, by name; all under ""

    def made(self, given: list[Json], param: str) -> list[Json]:
        self._waiting.clear()
        calls = []
        for call in given:
            function = required(call, "function", dict, param)
            name = required(function, "name", str, f"{param}.function")
            # The same in every turn, for the prompt cache; nine letters and digits, for Mistral's templates.
            call_id = optional(call, "id", str, param) or f"call{next(self._numbers):05}"
            for key in {"", name}:
                self._waiting[key].append(call_id)
            calls.append(tool_call(call_id, name, function.get("arguments") or {}))
        return calls

    def answered(self, message: Json, param: str) -> Json:
        name = optional(message, "tool_name", str, param) or ""
        oldest = self._waiting[name].popleft() if self._waiting[name] else None
        call_id = optional(message, "tool_call_id", str, param) or oldest
        return {key: value for key, value in (("name", name), ("tool_call_id", call_id)) if value}


def _parameters(given: Json) -> Json:
    """Go's client sends an unset keyword as "" or null."""
    schema = {"type": "object", "properties": {}} | {k: v for k, v in given.items() if v not in (None, "")}
    if isinstance(properties := schema["properties"], dict):
        return schema | {"properties": {name: _property(each) for name, each in properties.items()}}
    return schema


def _property(schema: Any) -> Any:
    """Python's client writes a union as "string, integer"."""
    if isinstance(schema, dict) and isinstance(kind := schema.get("type"), str) and "," in kind:
        return schema | {"type": [each.strip() for each in kind.split(",")]}
    return schema
