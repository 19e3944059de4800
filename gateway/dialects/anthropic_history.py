"""The messages of an Anthropic request: checked, and edited where llama-server would misread them."""

import re
from itertools import dropwhile
from operator import not_
from typing import Any

import orjson

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.conversation import allowance_for_arguments, whole_arguments
from gateway.dialects.fields import objects, optional, required

# Claude Code stamps each request anew. llama-server blanks the stamp, so it is no part of the prefix.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:[^\n]{0,256}?cch=)\w{5};")


def read(given: list[Json]) -> tuple[list[Json], list[str]]:
    """The messages, and their media."""
    history = _History()
    return [history.message(each, f"messages[{at}]") for at, each in enumerate(given)], history.media


def system_text(body: Json) -> str:
    system = body.get("system", "")
    if isinstance(system, str):
        texts = [system]
    else:
        texts = [required(block, "text", str, "system[].text") for block in objects(body, "system")]
    return "".join(_STAMP.sub(r"\1fffff;", text) for text in texts)


def blocks(message: Json) -> list[Json]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def text(message: Json) -> str:
    return "".join(block["text"] for block in blocks(message) if block.get("type") == "text")


def starts_turn(message: Json) -> bool:
    """Results of tools come in a user's message, but belong to the turn that called them."""
    return message["role"] == "user" and all(block.get("type") != "tool_result" for block in blocks(message))


class _History:
    def __init__(self) -> None:
        self.media: list[str] = []
        self._allowance = allowance_for_arguments()

    def message(self, message: Json, param: str) -> Json:
        required(message, "role", str, f"{param}.role")
        if isinstance(message.get("content"), str):
            return message
        required(message, "content", list, f"{param}.content")
        given = objects(message, "content", f"{param}.content")
        content = [self._block(block, f"{param}.content[{at}]") for at, block in enumerate(given)]
        if content and all(block.get("type") == "text" for block in content):
            # llama-server joins them too, unless its probe of the template failed: then it renders nothing.
            return message | {"content": "\n".join(dropwhile(not_, (block["text"] for block in content)))}
        return message | {"content": content}

    def _block(self, block: Json, param: str) -> Json:
        if block.get("type") == "tool_use":
            return block | {"input": self._whole_input(block.get("input"))}
        if block.get("type") != "tool_result":
            return self._part(block, param)
        if isinstance(block.get("content"), str | None):
            return block
        inner = objects(block, "content", f"{param}.content")
        return block | {"content": [self._part(each, f"{param}.content[]") for each in inner]}

    def _part(self, block: Json, param: str) -> Json:
        """llama-server skips what it does not know, so the model would answer without having seen it."""
        kind = block.get("type")
        if kind == "text":
            required(block, "text", str, f"{param}.text")
        elif kind in ("image", "document"):
            source = optional(block, "source", dict, f"{param}.source") or {}
            if kind == "document" and source.get("type") == "text":
                return {"type": "text", "text": required(source, "data", str, f"{param}.source.data")}
            if kind == "document":
                raise invalid("llama.cpp reads only documents of plain text; send this one's text", param)
            if source.get("type") == "url":
                self.media.append(required(source, "url", str, f"{param}.source.url"))
            elif source.get("type") == "base64":
                self.media.append("data:")
            else:
                raise invalid(f"`{param}.source.type` must be base64 or url", f"{param}.source.type")
        return block

    def _whole_input(self, value: Any) -> Json:
        """A client may keep the arguments of a call that was cut as the text that it got."""
        if isinstance(value, str):
            value = orjson.loads(whole_arguments(value, self._allowance))
        if value is None:
            return {}
        return value if isinstance(value, dict) else {"unparsed_arguments": value}
