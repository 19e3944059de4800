"""The messages of an Anthropic request: checked, and edited where llama-server would misread them."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from operator import not_
from typing import Any

import orjson

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.conversation import whole_arguments
from gateway.dialects.fields import objects, optional, required

# Claude Code stamps each request anew. llama-server blanks the stamp, so it is no part of the prefix.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:[^\n]{0,256}?cch=)\w{5};")


def read(message: Json, param: str) -> Iterator[str]:
    """Checks one message, and yields its media."""
    required(message, "role", str, f"{param}.role")
    if isinstance(message.get("content"), str):
        return
    required(message, "content", list, f"{param}.content")
    for at, block in enumerate(objects(message, "content", f"{param}.content")):
        where, kind = f"{param}.content[{at}]", block.get("type")
        if kind == "tool_use":
            block["input"] = _whole_input(block.get("input"))
        elif kind == "tool_result":
            if not isinstance(block.get("content"), str):
                for inner in objects(block, "content", f"{where}.content"):
                    yield from _read_block(inner, f"{where}.content[]")
        else:
            yield from _read_block(block, where)
    if message["content"] and all(block.get("type") == "text" for block in message["content"]):
        # llama-server joins them too, unless its probe of the template failed: then it renders nothing.
        texts = (block["text"] for block in message["content"])
        message["content"] = "\n".join(dropwhile(not_, texts))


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


def _read_block(block: Json, param: str) -> Iterator[str]:
    """llama-server skips what it does not know, so the model would answer without having seen it."""
    kind = block.get("type")
    if kind == "text":
        required(block, "text", str, f"{param}.text")
    elif kind in ("image", "document"):
        source = optional(block, "source", dict, f"{param}.source") or {}
        if kind == "document" and source.get("type") == "text":
            content = required(source, "data", str, f"{param}.source.data")
            block.clear()
            block |= {"type": "text", "text": content}
        elif kind == "document":
            raise invalid("llama.cpp reads only documents of plain text; send this one's text", param)
        elif source.get("type") == "url":
            yield required(source, "url", str, f"{param}.source.url")
        elif source.get("type") == "base64":
            yield "data:"
        else:
            raise invalid(f"`{param}.source.type` must be base64 or url", f"{param}.source.type")


def _whole_input(value: Any) -> Json:
    """A client may keep the arguments of a call that was cut as the text that it got."""
    if isinstance(value, str):
        value = orjson.loads(whole_arguments(value))
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"unparsed_arguments": value}
