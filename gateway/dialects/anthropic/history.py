"""The system prompt and the messages of an Anthropic request, as chat messages."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any

import orjson

from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.translation import (
    UNREAD_FILE,
    image_part,
    now_callable,
    summary_message,
    text_part,
    tool_call,
)

# Claude Code opens its system prompt with a line that is new in each conversation and means nothing to a
# model. Left in, it would keep conversations from sharing a cached prompt.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?[\w-]+=[^;\s]*;?)*\s*")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_STATUS_NOTES = {
    "failed": "[The tool failed.]",
    "running": "[The tool is still running.]",
}  # a chat has no field


def messages(request: Json, left_out: set[str]) -> list[Json]:
    """Adds to `left_out` the types of the blocks that the model does not get."""
    given = objects(request, "messages")
    if not given:
        raise invalid("`messages` must hold at least one message", "messages")
    last_user = max((at for at, each in enumerate(given) if each.get("role") == "user"), default=0)
    found: list[Json] = []
    for at, message in enumerate(given):
        param = f"messages[{at}]"
        for where, block in _blocks(message, param):
            if block.get("type") == "compaction" and optional(block, "content", str, f"{where}.content"):
                found = [summary_message(block["content"])]  # it stands for all that came before
            elif block.get("type") == "compaction" and block.get("encrypted_content"):
                left_out.add("compaction")
        if message.get("clear_at") != "next_user_message" or at > last_user:
            found += _message(message, param, left_out)
    return [{"role": "system", "content": system}, *found] if (system := _system(request)) else found


def tool_changes(request: Json) -> Iterator[tuple[str, Json]]:
    """The blocks that add and remove tools, in order, each with its `param`."""
    for at, message in enumerate(objects(request, "messages")):
        for where, block in _blocks(message, f"messages[{at}]"):
            for each in (block, *objects(block, "tool_changes", f"{where}.tool_changes")):
                if each.get("type") in _TOOL_CHANGES:
                    yield where, each


def _blocks(message: Json, param: str) -> list[tuple[str, Json]]:
    blocks = (
        [] if isinstance(message.get("content"), str) else objects(message, "content", f"{param}.content")
    )
    return [(f"{param}.content[{at}]", block) for at, block in enumerate(blocks)]


def _system(request: Json) -> str:
    system = request.get("system", "")
    if isinstance(system, str):
        texts = [system]
    else:
        texts = [required(block, "text", str, "system[].text") for block in objects(request, "system")]
    return "\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))


def _message(message: Json, param: str, left_out: set[str]) -> list[Json]:
    """Results of tools come in a user's message. In a chat they are messages of their own, and come first."""
    role = required(message, "role", str, f"{param}.role")
    if isinstance(message.get("content"), str):
        return [{"role": role, "content": message["content"]}]
    if role != "system":  # which may have only an `output_config`
        required(message, "content", list, f"{param}.content")
    results, parts, calls, thoughts = [], [], [], []
    for where, block in (blocks := _blocks(message, param)):
        if (kind := block.get("type")) == "tool_result":
            results.append(_result(block, where, left_out))
        elif kind == "tool_use":
            call_id, name = (optional(block, key, str, f"{where}.{key}") or "" for key in ("id", "name"))
            calls.append(tool_call(call_id, name, _arguments(block.get("input"))))
        elif kind == "thinking":
            thoughts.append(optional(block, "thinking", str, f"{where}.thinking") or "")
        elif kind != "compaction" and kind not in _TOOL_CHANGES:
            parts += _parts(block, where, left_out, from_tool=bool(results))
    said: Json = {"role": role, "content": list(dropwhile(text_part("").__eq__, parts))}
    said |= {"tool_calls": calls} if calls else {}
    said |= {"reasoning_content": "".join(thoughts)} if any(thoughts) else {}
    is_turn = not results and role != "system" and all(each.get("type") != "compaction" for _, each in blocks)
    return [*results, said] if said["content"] or calls or any(thoughts) or is_turn else results


def _result(block: Json, param: str, left_out: set[str]) -> Json:
    content = block.get("content")
    if not isinstance(content, str):
        content = _inner_parts(block, param, left_out, from_tool=True)
    status = "failed" if block.get("is_error") is True else block.get("status")
    if note := _STATUS_NOTES.get(str(status)):
        parts = [text_part(content)] if isinstance(content, str) else content
        content = [text_part(note), *parts]
    call_id = optional(block, "tool_use_id", str, f"{param}.tool_use_id") or ""
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _inner_parts(block: Json, param: str, left_out: set[str], from_tool: bool) -> list[Json]:
    inner = objects(block, "content", f"{param}.content")
    return [part for each in inner for part in _parts(each, f"{param}.content[]", left_out, from_tool)]


def _parts(block: Json, param: str, left_out: set[str], from_tool: bool) -> list[Json]:
    """Nothing for a block that only Anthropic's own models can read, such as redacted thinking."""
    kind = required(block, "type", str, f"{param}.type")
    if (cited := block.get("citations")) and cited != {"enabled": False}:
        left_out.add("citations")
    if kind == "text":
        return [text_part(required(block, "text", str, f"{param}.text"))]
    if kind == "tool_reference":
        name = required(block, "tool_name", str, f"{param}.tool_name")
        return [text_part(now_callable(name))]
    about = [text_part(block[key]) for key in ("title", "source", "context") if type(block.get(key)) is str]
    if kind == "search_result":
        return about + _inner_parts(block, param, left_out, from_tool=False)
    if kind not in ("image", "document"):
        left_out.add(kind)
        return []
    source = optional(block, "source", dict, f"{param}.source") or {}

    def field(key: str) -> str:
        return required(source, key, str, f"{param}.source.{key}")

    if kind == "document":
        if source.get("type") == "text" or isinstance(source.get("content"), str):
            return [*about, text_part(field("data" if source.get("type") == "text" else "content"))]
        if source.get("type") == "content":
            return about + _inner_parts(source, f"{param}.source", left_out, from_tool)
        if from_tool:
            left_out.add(kind)
            return [text_part(UNREAD_FILE)]
        raise invalid("llama.cpp reads only documents of plain text; send this one's text", param)
    if source.get("type") == "url":
        return [image_part(field("url"))]
    if source.get("type") == "base64":
        return [image_part(f"data:{source.get('media_type') or 'image/jpeg'};base64,{field('data')}")]
    raise invalid(f"`{param}.source.type` must be base64 or url", f"{param}.source.type")


def _arguments(value: Any) -> str:
    """A client may keep the arguments of a call that was cut as the text that it got."""
    if isinstance(value, str):
        return value
    return orjson.dumps(
        value if isinstance(value, dict) else {} if value is None else {"unparsed_arguments": value}
    ).decode()
